"""What `best` prints is safe to copy, and its advice is rare and works."""

import dataclasses
import re
import shlex
import shutil

import numpy as np
import pytest

import sweeper
from sweeper.protocol.history import HistoryPoint
from sweeper.protocol.messages import Baseline
from sweeper.results import advice
from sweeper.spec.variants import PLAIN_KEY
from sweeper.store.records import StudyRecord, TrialRecord
from tests.support import tiny
from tests.support.commands import cli, cli_json, script_spec, states, trials, write_spec
from tests.support.search import spec_of


def follow(advice):
    for command in re.search(r": (sweeper .*)", advice)[1].split(" && "):
        cli(*shlex.split(command)[1:])


def spec_that_improves_towards_its_edge():
    search = {"x": [1, 2, 3, 4, 6, 8, 12, 16, 32]}
    return script_spec("sweeper.report_metrics(1, eval_loss=1 / x)", search=search, sweep={"trials": 9})


def test_values_are_printed_exactly():
    said = cli("run", script_spec(search={"x": [0.9999], "beta": [0.123456789]})).stdout
    assert "Best: trial 0  x=0.9999 beta=0.123456789" in said and "0.9999  0.123456789" in cli("trials", "demo").stdout
    assert "0.9 to 0.9999999" in cli("check", "demo.yaml", "--set", "search.x={low: 0.9, high: 0.9999999}").stdout


def test_a_pruned_trial_that_beat_the_winner_is_named_and_its_retry_runs_to_the_end():
    body = """
    for progress in (0.25, 1):
        if not sweeper.report_metrics(progress, eval_loss=x + 1 - progress):
            break
        assert x > 1
    """
    sweep = {"pruner": "halving", "start_from": [{"x": 9}, {"x": 0}, {"x": 1}, {"x": 2}], "trials": 4}
    cli("run", script_spec(body, search={"x": [0, 1, 2, 9]}, sweep=sweep))
    assert states() == ["complete", "failed", "failed", "pruned"]
    (warning,) = cli_json("best", "demo")["warnings"]  # and none to search beyond 9
    follow(warning)
    assert (trials()[4].state, cli_json("best", "demo")["value"]) == ("complete", 2)


def test_a_usual_curve_and_an_edge_that_does_not_matter_get_no_advice():
    body = """
    for at, loss in zip((0.125, 0.25, 0.5, 1), (2.2, 1.8, 1.6, 1.5)):
        sweeper.report_metrics(at, eval_loss=loss - x / 1e5)
    """
    cli("run", script_spec(body, search={"x": [8, 16, 32]}))
    assert cli_json("best", "demo")["warnings"] == []


def test_the_command_that_widens_a_range_works():
    cli("run", spec_that_improves_towards_its_edge())
    follow(*cli_json("best", "demo")["warnings"])
    assert cli_json("best", "demo")["params"] == {"x": 64}


@pytest.mark.parametrize("count", [2, 3])
def test_a_few_trials_are_no_reason_to_widen_a_range(count):
    sweep = {"trials": count, "start_from": [{"x": x} for x in (32, 16, 8)[:count]]}
    cli("run", script_spec("sweeper.report_metrics(1, eval_loss=1 / x)", search={"x": [8, 16, 32]}, sweep=sweep))
    assert cli_json("best", "demo")["warnings"] == []


def made_up(x, *losses, state="complete"):
    reached = zip((0.125, 0.25, 0.5, 1.0), losses, strict=False)
    history = [HistoryPoint(at, {"eval_loss": loss}) for at, loss in reached]
    progress = history[-1].progress if history else 0.0
    value = losses[-1] if losses else None
    return TrialRecord(0, {"x": x}, state, history=history, value=value, selected_at=progress, progress=progress)


def advice_on(dimension, made_up_trials):
    settings = spec_of({"x": dimension}).model_dump(mode="json")
    study = StudyRecord("demo", "uid", settings, ".", len(made_up_trials), {}, 0)
    numbered = [dataclasses.replace(trial, number=number) for number, trial in enumerate(made_up_trials)]
    winner = min((trial for trial in numbered if trial.state == "complete"), key=lambda trial: trial.value)
    return " ".join(line for line in advice.about(study, "demo", numbered, winner, ()) if "edge" in line)


@pytest.mark.parametrize(
    ("dimension", "values", "wider"),
    [
        ({"low": 0.001, "high": 0.1, "log": True}, (0.1, 0.08, 0.05, 0.03, 0.02), "{low: 0.001, high: 0.4, log: true}"),
        ({"low": 2.0, "high": 12.0}, (2, 3, 4, 5, 6), "{low: 0.5, high: 12.0}"),
        ([2, 3, 4, 5, 6, 7, 8, 9, 10], (2, 3, 4, 5, 6), "[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]"),
    ],
)
def test_five_trials_in_order_support_a_wider_range_and_four_do_not(dimension, values, wider):
    """By chance, five come in order once in 120 times, and four once in 24."""
    ordered = [made_up(x, *[1 + place] * 4) for place, x in enumerate(values)]
    assert f"With x: {wider} under search" in advice_on(dimension, ordered)
    assert not advice_on(dimension, ordered[:4])
    assert not advice_on(dimension, [*ordered[:4], *ordered[:4]])  # a retry is no new evidence


def test_pruned_and_diverged_trials_count_at_the_data_that_they_saw():
    dimension = {"low": 2.0, "high": 12.0}
    winner = made_up(12, 5, 3, 2, 1)
    behind = [made_up(12 - step, 5 + step, state="pruned") for step in (1, 2, 3)]
    assert advice_on(dimension, [winner, *behind, made_up(8, state="diverged")])
    # Their last scores are in the same order, but at equal data the winner was the worst of them.
    ahead = [made_up(12 - step, 2 + step / 2, state="pruned") for step in (1, 2, 3, 4)]
    assert not advice_on(dimension, [winner, *ahead])


@pytest.mark.parametrize(
    ("optimum", "count", "least", "most"),
    [
        (None, 2, 0, 0),
        (None, 8, 0, 0.02),
        (None, 24, 0, 0.02),
        (0.75, 8, 0, 0.02),
        (0.75, 24, 0, 0.02),
        (1.3, 24, 0.4, 1),
    ],
)
def test_a_wider_range_is_seldom_advised_unless_the_optimum_lies_beyond(optimum, count, least, most):
    """`optimum` is a place in the range, from 0 to 1. Without one, the hyperparameter has no effect."""
    random = np.random.RandomState(0)
    advised = []
    for _ in range(300):
        places = random.rand(count)
        losses = 1 + random.normal(0, 0.1, count)
        if optimum is not None:
            losses += 2 * (places - optimum) ** 2
        study = [made_up(2 + 10 * place, *[loss] * 4) for place, loss in zip(places.tolist(), losses, strict=True)]
        advised.append(bool(advice_on({"low": 2.0, "high": 12.0}, study)))
    print(f"advised {np.mean(advised):.1%}")
    assert least <= np.mean(advised) <= most


@pytest.mark.recipes
def test_the_command_that_trains_longer_works_and_so_does_the_one_for_lost_weights(models):
    rows = tiny.write_jsonl("rows.jsonl", [row | {"completion": " red fox"} for row in tiny.pairs(40)])
    train = {"lr_scheduler": "constant", "learning_rate": 3e-4, "batch_size": 2}
    spec = tiny.spec_for(
        models("mistral"), rows, train=train, sweep={"pruner": "auto", "select": "best", "keep_top": 1}
    )
    study = sweeper.run(write_spec(spec))
    follow(*study.verdict()["warnings"])
    assert sweeper.open_study("tiny-longer").best().value < study.best().value
    shutil.rmtree(study.best().weights)
    follow(cli("export", "tiny", "out", code=2).stderr.partition("To get them")[2])
    assert sweeper.export(study, "out")["eval_loss"] == pytest.approx(study.best().value)


def test_a_winner_that_is_worse_than_the_untuned_model_gets_that_warning_alone():
    study = sweeper.run(spec_that_improves_towards_its_edge())
    for untuned, words in ((0.04, "at the edge"), (0.03, "worse than the untuned model")):
        with study.store.change() as change:
            change.save_baseline(Baseline({"eval_loss": untuned}, []), asked=0, variant=PLAIN_KEY)
        (warning,) = study.verdict()["warnings"]
        assert words in warning
