"""Variants that cannot run are set aside, and a slot that changes variants holds up no other."""

import pytest

from tests.support.commands import cli, script_spec, states, trials

WORKS_ONLY_WHEN_GOOD = """
assert sweeper.params()["kind"] == "good"
time.sleep(0.3)
sweeper.report_metrics(1, eval_loss=x)
"""


def with_kinds(*kinds, slots=1):
    search = {"x": {"low": 0.0, "high": 1.0}, "kind": {"one_of": {kind: {} for kind in kinds}}}
    resources = {"devices": f"cpu:{slots}"}
    return script_spec(
        WORKS_ONLY_WHEN_GOOD, search=search, sweep={"trials": 9, "sampler": "random"}, resources=resources
    )


@pytest.mark.parametrize("slots", [1, 4])
def test_three_variants_that_fail_at_once_leave_the_study_to_the_fourth(slots):
    said = cli("run", with_kinds("a", "b", "c", "good", slots=slots)).stdout
    assert len(trials()) == 9 and "Halted" not in said and "Best: trial" in said
    assert all((trial.state == "complete") == (trial.params["kind"] == "good") for trial in trials())


def test_the_study_ends_when_no_variant_can_run():
    cli("run", with_kinds("a", "b", "c"), code=1)
    assert states() == ["failed"] * 6
