"""Kills drivers, launchers and ranks, damages checkpoints, and restarts PostgreSQL, at seeded random moments.

CHAOS_FAULTS sets the number of faults for each store; `make test-chaos` runs the long version.
"""

import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import optuna
import pytest

import sweeper
from tests.support import reference, tiny
from tests.support.chaos import FAULTS, strike, victims
from tests.support.commands import (
    RESUMABLE,
    SEATED,
    background,
    events,
    pretend_gpus,
    resumable_history,
    scores_of,
    script_spec,
    trials,
    trials_worth,
    wait_for,
    workers,
    write_spec,
)

pytestmark = pytest.mark.faults

TRIAL = """
rank = subprocess.Popen(["sleep", "300"], start_new_session=True)
for progress in (0.25, 0.5, 1):
    time.sleep(0.2)
    sweeper.report_metrics(progress, eval_loss=x + 1 - progress)
    if rank.poll() is not None:  # as a launcher does when one of its ranks is killed
        os.kill(os.getpid(), signal.SIGKILL)
"""


def each_worker_has_its_launcher():
    launchers = victims("launcher")
    attempts = {process: variables["SWEEPER_ATTEMPT"] for process, variables in workers().items()}
    return set(attempts.values()) <= {attempts.get(process) for process in launchers}


def run_with_faults(spec, storage, request):
    """Strikes two drivers. Returns the count of each fault, and each complete trial as it was first seen."""
    rng = random.Random(7)
    done = Counter()
    server = request.getfixturevalue("postgres_server") if storage.startswith("postgres") else None
    with contextlib.ExitStack() as stack:

        def start(*more):
            return stack.enter_context(background("run", spec, "--storage", storage, *more))

        drivers = [start(), start()]
        stored = {}
        while done.total() < FAULTS:
            time.sleep(rng.uniform(0, 0.8))
            if not (kind := strike(rng, drivers, server)):
                continue
            done[kind] += 1
            drivers = [driver if driver.poll() is None else start() for driver in drivers]
            for trial in wait_for(lambda: [trials(storage=storage)])[0]:
                if trial.state == "complete":
                    assert stored.setdefault(trial.number, trial) == trial
        # What a killed launcher leaves is for a driver to end, so the drivers must outlive the last fault.
        time.sleep(1)  # a process shows no variables while it starts its program, and so would be missed
        wait_for(each_worker_has_its_launcher, seconds=30)
    wait_for(lambda: not workers(), seconds=30)
    return done, stored


def test_no_fault_loses_a_result_leaves_an_orphan_changes_the_count_or_overfills_a_card(storage, request, monkeypatch):
    pretend_gpus(monkeypatch, 1)
    spec = script_spec(SEATED + TRIAL, resources={"devices": "gpu", "trials_per_device": 4}, sweep={"trials": 100_000})
    done, stored = run_with_faults(spec, storage, request)
    total = len(trials(storage=storage)) + 3
    with background("run", spec, "--storage", storage, "--trials", total) as last:
        assert last.wait(120) == 0

    all_trials = trials(storage=storage)
    print(f"{dict(done)}: {total} trials, {sum(trial.attempts for trial in all_trials)} attempts")
    assert [(trial.number, trial.state) for trial in all_trials] == [(number, "complete") for number in range(total)]
    assert all(trial.value == pytest.approx(trial.params["x"]) and len(trial.history) == 3 for trial in all_trials)
    assert all(all_trials[number] == trial for number, trial in stored.items())
    assert len({trial.params["x"] for trial in all_trials}) == total and any(trial.attempts > 1 for trial in all_trials)
    assert sorted(path.name for path in Path().glob("seat-*")) == [f"seat-0-{seat}" for seat in range(4)]
    finished = [path.parent for path in Path("sweeps").glob("*/trials/*/*/exit-status") if path.read_text() == "0"]
    assert sorted(finished) == sorted(Path(f"sweeps/demo/trials/{t.number}/attempt-{t.attempts}") for t in all_trials)
    theirs = optuna.load_study(study_name="demo", storage=storage.replace("postgresql:", "postgresql+psycopg:"))
    assert [trial.value for trial in theirs.trials] == [trial.value for trial in all_trials]
    assert not workers() and "Traceback" not in Path("driver.log").read_text()


def test_no_fault_spoils_a_parked_trial_or_the_budgets_count(storage, request, monkeypatch):
    monkeypatch.setenv("STEP_SECONDS", "0.05")
    spec = script_spec(RESUMABLE, resumable=True, resources={"devices": "cpu:2"}, sweep={"budget": 100_000})
    _, stored = run_with_faults(spec, storage, request)
    budget = sweeper.open_study("demo", storage).status()["spent"] + 5
    with background("run", spec, "--storage", storage, "--budget", budget) as last:
        assert last.wait(120) == 0

    study = sweeper.open_study("demo", storage)
    all_trials = study.trials()
    status = study.status()
    assert status["state"] == "finished" and trials_worth() <= status["spent"] <= budget
    assert {trial.state for trial in all_trials} == {"complete", "pruned"}
    assert all(scores_of(trial) == resumable_history(trial) for trial in all_trials)
    assert all(all_trials[number] == trial for number, trial in stored.items())
    assert any("parked" in study.logs(trial.number) for trial in all_trials if trial.progress > 0.125)
    assert not workers() and "Traceback" not in Path("driver.log").read_text()


WRAPPED = """
Path(f"pid-{os.getpid()}").touch()
for progress in (0.25, 0.5, 1):
    time.sleep(0.2)
    sweeper.report_metrics(progress, eval_loss=x + 1 - progress)
"""
WRAPPERS = {
    "shell": ["sh", "-c", f"{sys.executable} demo.py; exit $?"],
    "torchrun": ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "demo.py"],
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_script_that_is_killed_under_its_own_launcher_ends_with_its_exact_score(wrapper):
    rng = random.Random(3)
    kills = 4
    seen = set()
    with background("run", script_spec(WRAPPED, command=WRAPPERS[wrapper], sweep={"trials": 2})) as driver:
        for attempt in range(1, kills + 1):
            ranks = 2 if wrapper == "torchrun" else 1
            wait_for(lambda attempt=attempt, ranks=ranks: len(list(Path().glob("pid-*"))) == attempt * ranks)
            fresh = sorted(set(Path().glob("pid-*")) - seen)
            seen |= set(fresh)
            time.sleep(rng.uniform(0, 0.25))
            os.kill(int(rng.choice(fresh).name[4:]), (signal.SIGKILL, signal.SIGTERM)[attempt % 2])
        assert driver.wait(120) == 0
    all_trials = trials()
    assert [(trial.state, trial.attempts) for trial in all_trials] == [("complete", kills + 1), ("complete", 1)]
    assert all(trial.value == pytest.approx(trial.params["x"]) and len(trial.history) == 3 for trial in all_trials)


def flip_a_bit(path):
    raw = bytearray(path.read_bytes())
    raw[-5] ^= 0x40
    path.write_bytes(raw)


def test_a_trial_whose_checkpoint_is_damaged_ends_with_its_exact_score(models):
    from sweeper.training.failures import DamagedCheckpoint
    from sweeper.training.state import check_checkpoint

    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(42))
    folder = Path("sweeps/tiny/trials/0")
    spec = write_spec(tiny.spec_for(models("mistral"), rows, train={"epochs": 12, "learning_rate": 1e-3}))
    with background("run", spec) as driver:
        wait_for(lambda: sum(event["type"] == "step" for event in events(folder)) > 2)
        driver.send_signal(signal.SIGTERM)
        driver.wait(60)
    (checkpoint,) = folder.glob("attempt-1/checkpoint-*")
    check_checkpoint(checkpoint, folder, None)
    names = ("adapter_model.safetensors", "optimizer.pt", "scheduler.pt", "sweeper.json")
    for name, has_manifest in itertools.product(names, (True, False)):
        copy = Path(shutil.copytree(checkpoint, f"{name}-{has_manifest}"))
        if has_manifest:
            (copy / name).unlink()
        else:
            (copy / "manifest.json").unlink()
            os.truncate(copy / name, 20)
        with pytest.raises(DamagedCheckpoint):
            check_checkpoint(copy, folder, None)
    flip_a_bit(checkpoint / names[0])
    study = sweeper.run(spec)
    assert "paused: starts over: rank 0: its checkpoint" in study.logs(0)
    assert study.best().eval_loss == pytest.approx(reference.trained_score(study, {}), abs=1e-4)
