"""The guard of a merge tells a loss from the noise of a coarse metric."""

import math

import pytest

from sweeper.exporting.guard import GainGuard
from sweeper.protocol.examples import Examples, Scored
from sweeper.spec import load_spec
from tests.support import tiny

EXAMPLES = 100


def scored(right, loss=1.0, margin=2.0):
    """`right` are the numbers of the examples that were answered rightly."""
    hits = [float(number in right) for number in range(EXAMPLES)]
    examples = Examples(
        losses=[loss] * EXAMPLES, scores={"preference_accuracy": hits, "preference_margin": [margin] * EXAMPLES}
    )
    return Scored(
        {"eval_loss": loss, "preference_accuracy": len(right) / EXAMPLES, "preference_margin": margin}, examples
    )


def guard_of(metric):
    sections = {"train": {"objective": "dpo"}, "sweep": {"metric": metric}}
    spec = load_spec(tiny.spec_for("some/model", __file__, **sections))
    untuned = {"eval_loss": 3.0, "preference_accuracy": 0.5, "preference_margin": 0.0}
    return GainGuard(spec, untuned, [1] * EXAMPLES, scored(range(70)))


@pytest.mark.parametrize(
    ("merged", "widens", "refuses"),
    [
        pytest.param(scored(range(70), margin=1.85), False, False, id="nine tenths of the margin are kept"),
        pytest.param(scored(range(10, 76)), False, False, id="ten examples are lost and six are won"),
        pytest.param(scored(range(64)), True, False, id="six examples are lost"),
        pytest.param(scored(range(50)), True, True, id="twenty examples are lost"),
        pytest.param(scored(range(70), margin=1.5), True, True, id="a quarter of the margin is lost"),
        pytest.param(scored(range(70), margin=math.nan), True, True, id="the model overflows"),
    ],
)
def test_a_merge_is_widened_on_a_likely_loss_and_refused_on_a_certain_one(merged, widens, refuses):
    guard = guard_of("preference_accuracy")
    assert bool(guard.lost_to_rounding(merged)) == widens
    assert bool(guard.clearly_lost(merged)) == refuses


def test_a_study_that_was_ranked_by_its_loss_keeps_that_gain_too():
    assert guard_of("eval_loss").clearly_lost(scored(range(70), loss=1.1)) is None
    assert "eval_loss from 1.0000 to 1.2500" in guard_of("eval_loss").clearly_lost(scored(range(70), loss=1.25))
