"""Variants that cannot run are set aside, and a slot that changes variants holds up no other."""

import pytest

from sweeper.driver.loop import Driver
from sweeper.launchers.local import Worker
from tests.support import tiny
from tests.support.commands import cli, script_spec, states, trials, write_spec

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


@pytest.mark.integration
def test_the_driver_goes_on_listening_while_a_slots_old_worker_ends(models, monkeypatch):
    """A worker here ends only at the driver's next look at its trials, so waiting for it would be in vain."""
    stopping = set()
    started = []
    alive_at_start = []
    stop = Worker.stop
    begin = Worker.__init__
    listen = Driver.listen

    def listening(driver):
        while stopping:
            stop(stopping.pop())
        listen(driver)

    def beginning(worker, *arguments):
        alive_at_start.append(sum(other.process.poll() is None for other in started))
        started.append(worker)
        begin(worker, *arguments)

    def stopping_later(worker):
        if states("tiny") == ["complete"] * 2:
            stop(worker)
        stopping.add(worker)

    monkeypatch.setattr(Driver, "listen", listening)
    monkeypatch.setattr(Worker, "__init__", beginning)
    monkeypatch.setattr(Worker, "stop", stopping_later)
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(42))
    cli("run", write_spec(tiny.spec_for(models("mistral"), rows, search={"model.quantization": ["nf4", "none"]})))
    assert states("tiny") == ["complete"] * 2 and alive_at_start == [0, 0]
