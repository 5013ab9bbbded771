"""Kills drivers, launchers and ranks, and restarts PostgreSQL, at seeded random moments.

CHAOS_FAULTS sets the number of faults for each store; `make test-chaos` runs the long version.
"""

import contextlib
import os
import random
import time
from collections import Counter
from pathlib import Path

import optuna
import psutil
import pytest

from tests.support.commands import background, script_spec, trials, wait_for, workers

pytestmark = pytest.mark.faults

FAULTS = int(os.environ.get("CHAOS_FAULTS", "25"))
TRIAL = """
rank = subprocess.Popen(["sleep", "300"], start_new_session=True)
for progress in (0.25, 0.5, 1):
    time.sleep(0.2)
    sweeper.report_metrics(progress, eval_loss=x + 1 - progress)
    if rank.poll() is not None:  # as a launcher does when one of its ranks is killed
        os.kill(os.getpid(), signal.SIGKILL)
"""


def victims(kind):
    found = []
    for process in workers():
        with contextlib.suppress(psutil.Error):
            if ("keeper.py" in " ".join(process.cmdline())) == (kind == "launcher"):
                found.append(process)
    return found


def test_no_fault_loses_a_result_leaves_an_orphan_or_changes_the_count(storage, request):
    rng, done = random.Random(7), Counter()
    server = request.getfixturevalue("postgres_server") if storage.startswith("postgres") else None
    spec = script_spec(TRIAL, resources={"devices": "cpu:2"}, sweep={"trials": 100_000})
    with contextlib.ExitStack() as stack:

        def start(*more):
            return stack.enter_context(background("run", spec, "--storage", storage, *more))

        drivers, stored = [start(), start()], {}
        while done.total() < FAULTS:
            time.sleep(rng.uniform(0, 0.8))
            kind = rng.choice(["driver", "launcher", "rank", "launcher", "rank"] + ["database"] * bool(server))
            if kind == "driver":
                rng.choice(drivers).kill()
            elif kind == "database":
                server.stop()
                time.sleep(rng.uniform(0, 1))
                server.start()
            elif found := victims(kind):
                with contextlib.suppress(psutil.NoSuchProcess):
                    rng.choice(found).kill()
            else:
                continue
            done[kind] += 1
            drivers = [driver if driver.poll() is None else start() for driver in drivers]
            for trial in wait_for(lambda: [trials(storage=storage)])[0]:
                if trial.state == "complete":
                    assert stored.setdefault(trial.number, trial) == trial
    wait_for(lambda: not workers(), seconds=30)
    total = len(trials(storage=storage)) + 3
    with background("run", spec, "--storage", storage, "--trials", total) as last:
        assert last.wait(120) == 0

    found = trials(storage=storage)
    print(f"{dict(done)}: {total} trials, {sum(trial.attempts for trial in found)} attempts")
    assert [(trial.number, trial.state) for trial in found] == [(number, "complete") for number in range(total)]
    assert all(trial.value == pytest.approx(trial.params["x"]) and len(trial.history) == 3 for trial in found)
    assert all(found[number] == trial for number, trial in stored.items())
    assert len({trial.params["x"] for trial in found}) == total and any(trial.attempts > 1 for trial in found)
    finished = [path.parent for path in Path("sweeps").glob("*/trials/*/*/exit-status") if path.read_text() == "0"]
    assert sorted(finished) == sorted(Path(f"sweeps/demo/trials/{t.number}/attempt-{t.attempts}") for t in found)
    theirs = optuna.load_study(study_name="demo", storage=storage.replace("postgresql:", "postgresql+psycopg:"))
    assert [trial.value for trial in theirs.trials] == [trial.value for trial in found]
    assert not workers() and "Traceback" not in Path("driver.log").read_text()
