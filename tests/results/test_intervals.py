"""No interval leaves its metric's range, and none is given where the seeds are too few."""

import math
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from sweeper.protocol.examples import Examples
from sweeper.results import bounds, confirmation, pairing
from sweeper.spec import load_spec
from sweeper.spec.metrics import METRICS
from sweeper.store.records import TrialRecord
from tests.support.commands import cli, cli_json, script_spec

T_OF_3_SEEDS = 4.303  # Student's t for two degrees of freedom


def confirmed(metric, *finalists, direction="auto"):
    """Each finalist is given by its scores on the new seeds. Returns what `confirm` said, and `best --json`."""
    body = f"""
    repeat = int(os.environ["SWEEPER_SEED"]) % 1000 - 42
    sweeper.report_metrics(1, **{{{metric!r}: {finalists}[x][repeat]}})
    """
    points = [{"x": x} for x in range(len(finalists))]
    sweep = {"metric": metric, "direction": direction, "start_from": points}
    cli("run", script_spec(body, search={"x": list(range(len(finalists)))}, sweep=sweep))
    said = cli("confirm", "demo", "--seeds", len(finalists[0])).stdout
    return said, cli_json("best", "demo")


def intervals(best):
    return [finalist["interval"] for finalist in best["confirmation"]["finalists"]]


def test_two_seeds_that_could_mean_any_accuracy_claim_nothing():
    said, best = confirmed("accuracy", [0.08, 0.26], [0.02, 0.03])
    assert intervals(best) == [None, approx([0, 0.025 + 12.706 * 0.005], abs=1e-4)] and best["tied"] == [1]
    cli("report", "demo")
    for text in (said, Path("demo.html").read_text()):
        assert "over 2 new seeds, which are too few for an interval. They gave 0.0800, 0.2600." in text
        assert "2 seeds are too few to tell it from trial 1" in text


@pytest.mark.parametrize(
    ("metric", "scores", "highest"),
    [("eval/accuracy", [0.97, 0.98, 0.99], 1), ("f1", [97, 98, 99], 100), ("margin", [0.97, 0.98, 0.99], math.inf)],
)
def test_a_means_interval_ends_where_its_metric_does(metric, scores, highest):
    half = T_OF_3_SEEDS * (scores[1] - scores[0]) / 3**0.5
    best = confirmed(metric, scores, direction="maximize")[1]
    assert intervals(best) == [approx([scores[1] - half, min(highest, scores[1] + half)], rel=1e-4)]


def test_scores_that_agree_by_luck_give_no_interval():
    said, best = confirmed("accuracy", [0.6, 0.6], [0.55, 0.56])
    assert intervals(best)[0] is None and "which all gave that score, and are too few for an interval" in said


def test_finalists_without_any_spread_are_told_apart_only_on_six_seeds():
    spec = built_in_spec(sweep={"metric": "exact_match"})
    for seeds, tied in ((2, [1]), (5, [1]), (6, [])):
        runs = {
            number: [TrialRecord(number, {}, "complete", value=score, seed=seed) for seed in range(seeds)]
            for number, score in enumerate((0.75, 0.5))
        }
        assert confirmation.supported(confirmation.conclude(spec, runs), bounds.SHARE).tied == tied


def test_every_built_in_metric_has_its_bounds():
    assert bounds.BUILT_IN.keys() == METRICS.keys()


def built_in_spec(**sections):
    return load_spec({"model": {"name": "org/model"}, "data": {"train": {"hub": "org/rows"}}, **sections})


def test_a_users_metric_has_bounds_only_where_its_name_or_its_examples_tell():
    Path("mine.py").write_text("def solved(completions, **_): ...")
    spec = built_in_spec(metrics={"solved": {"scorer": "mine.py:solved"}, "right": {"kind": "chrf"}})
    assert bounds.of_metric(spec, "right", [0.5]) == bounds.Bounds(0, 100)
    assert bounds.of_metric(spec, "solved", [0.5], [0.0, 1.0, 1.0]) == bounds.Bounds(0, 1)
    assert bounds.of_metric(spec, "solved", [0.5], [0.0, 0.3, 1.0]) == bounds.Bounds()
    script = load_spec({"command": ["python"]})
    assert bounds.of_metric(script, "eval_loss", [0.5, 3]) == bounds.Bounds(0, math.inf)
    assert bounds.of_metric(script, "eval_loss", [0.5, -3]) == bounds.Bounds()
    assert bounds.of_metric(script, "accuracy_gain", [0.5]) == bounds.Bounds()


def test_a_gain_in_macro_f1_is_at_most_one():
    spec = built_in_spec(train={"objective": "classification"}, sweep={"metric": "macro_f1"})
    labels = np.arange(12) % 2
    untuned = 1 - labels
    untuned[0] = labels[0]
    models = [Examples(counts={"macro_f1": np.stack([labels, said], 1).tolist()}) for said in (untuned, labels)]
    low, high = pairing.paired(spec.objective, spec, models, [[], []], list(range(12))).gain_interval
    assert 0.5 < low < 1 - 1 / 13 < high == 1  # the untuned model's F1 is 2/13 in one class, and 0 in the other


def test_a_gain_in_perplexity_leaves_one_of_at_least_one():
    assert pairing.in_its_unit([math.log(2), 5], "perplexity", 4) == approx([2, 3])
    assert -math.inf < pairing.in_its_unit([-1e9, 0], "perplexity", 4)[0] < -1e300
