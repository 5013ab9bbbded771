"""Which scores are within a limit, and how limits order one trial's evaluations."""

import pytest

from sweeper.spec.limits import Limit, breach, rank_within
from sweeper.spec.metrics import Objective

LOSS = Objective("eval_loss", "minimize")


@pytest.mark.parametrize(
    ("limit", "untuned", "within", "past"),
    [
        (Limit(min=1, max=2), None, [1, 1.5, 2], [0.9, 2.1]),
        (Limit(min="-10%", max="+10%"), 50, [45, 50, 55], [44.9, 55.1]),
        (Limit(min="-10%", max="+10%"), -50, [-55, -50, -45], [-55.1, -44.9]),
        (Limit(min="-1", max="+2"), -50, [-51, -48], [-51.1, -47.9]),
    ],
)
def test_both_bounds_hold_and_a_change_keeps_its_sign_below_zero(limit, untuned, within, past):
    allowed = [
        score for score in within + past if not breach({"reward": limit}, {"reward": score}, {"reward": untuned})
    ]
    assert allowed == within


def test_a_change_from_the_untuned_model_counts_once_that_has_been_scored():
    limits = {"harm": Limit(max="+1"), "size": Limit(max=5)}
    evaluations = [
        {"eval_loss": 3, "harm": 0, "size": 1},
        {"eval_loss": 2, "harm": 9, "size": 1},
        {"eval_loss": 1, "harm": 9, "size": 9},
    ]

    def best_loss(untuned):
        return min(evaluations, key=lambda scores: rank_within(LOSS, limits, scores, untuned))["eval_loss"]

    assert best_loss(None) == 2
    assert best_loss({"harm": 0}) == 3
