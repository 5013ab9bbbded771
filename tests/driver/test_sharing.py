"""Several trials on one GPU. A stand-in for nvidia-smi lists it, and the trials are scripts."""

from pathlib import Path

import pytest
from pytest import approx

import sweeper
from sweeper.driver import sharing
from sweeper.driver.sharing import throughput
from sweeper.launchers import devices, local
from sweeper.launchers.devices import Gpu, Slot
from sweeper.spec.settings import Resources
from sweeper.store.records import TrialRecord
from tests.support.commands import (
    GATED,
    SEATED,
    background,
    cli,
    cli_json,
    pretend_gpus,
    request_of,
    script_spec,
    states,
    trials,
    wait_for,
)


def on_gpus(trials_per_device):
    return {"devices": "gpu", "trials_per_device": trials_per_device}


def running(name="demo"):
    return [trial.number for trial in trials(name) if (trial.state, trial.progress) == ("running", 0.5)]


def most_seated():
    return max(int(path.name.rpartition("-")[2]) for path in Path().glob("seat-*")) + 1


def test_four_scripts_share_one_card_and_never_five(monkeypatch):
    pretend_gpus(monkeypatch, 1)
    spec = script_spec(SEATED + GATED, resources=on_gpus(4), sweep={"trials": 10})
    other = script_spec(SEATED + GATED, name="other", resources=on_gpus(4), sweep={"trials": 2})
    with background("run", spec) as first:
        wait_for(lambda: running() == [0, 1, 2, 3])
        with background("run", other, log="other.log") as second:
            wait_for(lambda: "Waiting for gpu:0" in Path("other.log").read_text())
            assert [(place["devices"], place["trials"]) for place in cli_json("status", spec)["devices"]] == [
                ("gpu:0", [0, 1, 2, 3])
            ]
            assert "trials 0, 1, 2, 3" in cli("status", spec).stdout
            Path("go").touch()
            assert first.wait(120) == second.wait(120) == 0
    assert states() + states("other") == ["complete"] * 12 and most_seated() == 4


def test_trials_spread_over_the_cards_before_they_share_one(monkeypatch):
    pretend_gpus(monkeypatch, 2)
    spec = script_spec(GATED, resources=on_gpus(4), sweep={"trials": 3})
    with background("run", spec):
        wait_for(lambda: running() == [0, 1, 2])
        assert [place["trials"] for place in cli_json("status", spec)["devices"]] == [[0, 2], [1]]


def test_a_budget_of_device_time_charges_each_trial_its_share(monkeypatch):
    pretend_gpus(monkeypatch, 1)
    sweep = {"budget": "1h", "trials": 3, "pruner": "none"}
    study = sweeper.run(
        script_spec("time.sleep(2)\nsweeper.report_metrics(1, eval_loss=x)", resources=on_gpus(3), sweep=sweep)
    )
    spans = [trial.spans[0] for trial in study.snapshot().trials]
    card_seconds = max(span.end for span in spans) - min(span.start for span in spans)
    assert sum(trial.seconds for trial in study.trials()) > 2 * card_seconds
    assert 3600 * study.status()["spent"] == approx(card_seconds, rel=0.25)
    assert request_of("sweeps/demo/trials/0")["most_seconds"] == approx(3600, abs=5)


def test_a_trials_timeout_counts_its_share_too(monkeypatch):
    pretend_gpus(monkeypatch, 1)
    sweep = {"trials": 4, "trial_timeout": "3s"}
    body = "time.sleep(3.5)\nsweeper.report_metrics(1, eval_loss=x)"
    sweeper.run(script_spec(body, resources=on_gpus(4), sweep=sweep))
    assert states() == ["complete"] * 4


# The card holds two trials, and none with the value 1.
TWO_FIT = """
if seat >= 2 or x == 1:
    raise RuntimeError(ERROR)
time.sleep(0.5)
sweeper.report_metrics(1.0, eval_loss=x)
"""


@pytest.mark.parametrize(
    "error", ["CUDA out of memory. Tried to allocate 2.00 GiB", "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED"]
)
def test_a_trial_that_a_neighbour_crowds_out_runs_again_with_fewer_and_loses_nothing(monkeypatch, error):
    pretend_gpus(monkeypatch, 1)
    body = SEATED + TWO_FIT.replace("ERROR", repr(error))
    study = sweeper.run(script_spec(body, resources=on_gpus(4), sweep={"trials": 8}))
    assert [(trial.state, trial.value, trial.error) for trial in study.trials()] == [
        ("complete", approx(trial.params["x"]), None) for trial in study.trials()
    ]
    assert {trial.state.name for trial in study.to_optuna().trials} == {"COMPLETE"}
    crowded = [trial for trial in study.snapshot().trials if trial.attempts > 1]
    assert crowded and "fewer trials on its GPU" in study.logs(crowded[0].number)
    for trial in crowded:
        assert trial.spans[1].most_neighbours < trial.spans[0].most_neighbours and not trial.kills


def test_a_trial_is_oom_only_alone_and_the_others_then_share_again(monkeypatch):
    pretend_gpus(monkeypatch, 1)
    body = SEATED + TWO_FIT.replace("ERROR", "'CUDA out of memory'")
    study = sweeper.run(script_spec(body, resources=on_gpus(2), sweep={"trials": 6, "start_from": [{"x": 1.0}]}))
    hopeless, *others = study.snapshot().trials
    assert (hopeless.state, [span.most_neighbours for span in hopeless.spans]) == ("oom", [1, 0])
    assert {trial.state for trial in others} == {"complete"}
    assert any(trial.spans[0].most_neighbours for trial in others if trial.spans[0].start > hopeless.spans[1].end)


# It claims to hold PEAK bytes through torch, and trains for 20 reports that each take as long as STEP says.
MEASURED = """
from types import SimpleNamespace
sys.modules["torch.cuda"] = SimpleNamespace(is_initialized=lambda: True, max_memory_allocated=lambda: PEAK)
own = Path(f"training-{os.getpid()}")
own.touch()
for report in range(1, 21):
    sharing = len(list(Path().glob("training-*")))
    time.sleep(STEP)
    sweeper.report_metrics(report / 20, eval_loss=x)
own.unlink()
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("peak_gib", "step", "count", "most", "last"),
    [(18, "0.15", 10, 3, 3), (1, "0.1 * sharing**2", 4, 2, 1), (0, "0.1", 2, 1, 1)],
    ids=["until memory is full", "until throughput stays level", "not without a measured peak"],
)
def test_auto_adds_one_trial_at_a_time(monkeypatch, peak_gib, step, count, most, last):
    pretend_gpus(monkeypatch, 1)
    monkeypatch.setattr(local, "cores", lambda: 8)
    monkeypatch.setattr(throughput, "ENOUGH_SECONDS", 1.0)
    monkeypatch.setattr(throughput, "SHORTEST_STRETCH_SECONDS", 0.4)
    monkeypatch.setattr(sharing, "DECIDE_EVERY_SECONDS", 0.1)
    limits = []
    limit = sharing.Sharing._limit
    monkeypatch.setattr(sharing.Sharing, "_limit", lambda self: limits.append(limit(self)) or limits[-1])
    body = SEATED + MEASURED.replace("PEAK", str(peak_gib * 2**30)).replace("STEP", step)
    sweeper.run(script_spec(body, resources={"devices": "gpu"}, sweep={"trials": count}))
    assert (most_seated(), limits[0], limits[-1]) == (most, 1, last) and states() == ["complete"] * count


class Simulated:
    """An attempt whose progress the test moves."""

    def __init__(self, number, speed):
        self.trial = TrialRecord(number, {})
        self.speed = speed


@pytest.mark.parametrize(("kept_speed", "rises"), [(1.0, True), (0.7, True), (0.55, False)])
@pytest.mark.parametrize("neighbours_speed", [1e-4, 1e-2])
def test_throughput_is_judged_by_each_trials_own_speed_whatever_its_pauses(kept_speed, rises, neighbours_speed):
    meter, first, second = throughput.Throughput(), Simulated(0, 1e-3), Simulated(1, neighbours_speed)
    for now in range(100):
        on_gpu = [first] if now < 20 else [first, second]
        is_loading = 20 <= now < 60  # in which it slows nobody down
        for attempt in on_gpu:
            pauses = now % 20 in (5, 6, 7) or (attempt is second and is_loading)
            if not pauses:
                attempt.trial.progress += attempt.speed * (kept_speed if now >= 60 else 1)
            meter.observe(attempt, [other for other in on_gpu if other is not attempt], now)
        assert now >= 60 or not meter.is_known(2)
    assert meter.is_known(2) and meter.rises_at(2) == rises


def test_a_seat_is_locked_against_itself_and_against_the_whole_card(monkeypatch, tmp_path):
    monkeypatch.setenv("SWEEPER_LOCK_DIR", str(tmp_path))

    def lock(seat):
        return devices.lock(Slot("gpu:0", 1, (Gpu("0", "a"),), seat=seat))

    first, second = lock(0), lock(1)
    assert first and second and lock(0) is lock(None) is None
    devices.unlock(first)
    assert lock(None) is None
    devices.unlock(second)
    whole = lock(None)
    assert whole and lock(0) is None
    devices.unlock(whole)


def test_sharing_that_cannot_happen_is_refused_or_named():
    resources = {"devices": "gpu", "devices_per_trial": 2, "trials_per_device": 2}
    assert "only one-device trials share a GPU" in cli("run", script_spec(resources=resources), code=2).stderr
    assert "auto or a number of trials" in cli("run", script_spec(resources=on_gpus(0)), code=2).stderr
    slots, warnings = local.find_slots(Resources(devices="cpu:2", trials_per_device=4))
    assert [slot.seats for slot in slots] == [1, 1] and "has no effect here" in warnings[0]
