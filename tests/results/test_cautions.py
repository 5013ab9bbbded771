"""What `best` prints is safe to copy, and its advice is rare and works."""

import re
import shlex
import shutil

import pytest

import sweeper
from sweeper.protocol.messages import Baseline
from tests.support import tiny
from tests.support.commands import cli, cli_json, script_spec, states, trials, write_spec


def follow(advice):
    for command in re.search(r": (sweeper .*)", advice)[1].split(" && "):
        cli(*shlex.split(command)[1:])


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
    cli("run", script_spec("sweeper.report_metrics(1, eval_loss=1 / x)", search={"x": [8, 16, 32]}))
    follow(*cli_json("best", "demo")["warnings"])
    assert cli_json("best", "demo")["params"] == {"x": 64}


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
    study = sweeper.run(script_spec("sweeper.report_metrics(1, eval_loss=1 / x)", search={"x": [8, 16, 32]}))
    for untuned, words in ((0.04, "at the edge"), (0.03, "worse than the untuned model")):
        with study.store.change() as change:
            change.save_baseline(Baseline({"eval_loss": untuned}, []), asked=0)
        (warning,) = study.verdict()["warnings"]
        assert words in warning
