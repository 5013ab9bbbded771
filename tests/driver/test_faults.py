"""Kills, hangs, outages, a full disk and rival drivers, on trials that are scripts."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import time
from pathlib import Path

import pytest

import sweeper
from sweeper.client.channel import Channel
from sweeper.driver.claims import Claims
from sweeper.errors import StoreUnavailable
from sweeper.protocol.folders import StudyFolder
from sweeper.protocol.messages import Evaluation
from sweeper.store.records import DriverRecord
from sweeper.store.studies import StudyChange
from tests.support import postgres
from tests.support.commands import (
    BOWL,
    GATED,
    RESUMABLE,
    background,
    cli,
    pretend_gpus,
    resumable_history,
    scores_of,
    script_spec,
    states,
    trials,
    wait_for,
    workers,
)

pytestmark = pytest.mark.faults

STUBBORN = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "300"], start_new_session=True)
"""
ONE = {"trials": 1}


def halfway(count=1, storage=None):
    return wait_for(
        lambda: [trial.progress for trial in trials(storage=storage) if trial.state == "running"] == [0.5] * count
    )


def keepers():
    return [process for process in workers() if "supervisor.py" in " ".join(process.cmdline())]


@pytest.mark.cold
def test_after_a_killed_driver_nothing_survives_and_the_same_command_takes_over_at_once():
    spec = script_spec(STUBBORN + GATED, sweep=ONE)
    with background("run", spec):
        halfway()
    wait_for(lambda: not workers(), seconds=30)
    assert states() == ["paused"]
    Path("go").touch()
    with background("run", spec, SWEEPER_LEASE_SECONDS="3600") as driver:
        assert driver.wait(60) == 0
    assert [(trial.state, trial.attempts) for trial in trials()] == [("complete", 2)]


@pytest.mark.cold
def test_after_a_killed_launcher_its_orphans_are_gone_before_the_trial_goes_on():
    with background("run", script_spec(STUBBORN + GATED, sweep=ONE)) as driver:
        halfway()
        keepers()[0].kill()
        wait_for(lambda: trials()[0].attempts == 2)
        assert not any(variables["SWEEPER_ATTEMPT"].endswith("attempt-1") for variables in workers().values())
        Path("go").touch()
        assert driver.wait(60) == 0
    assert (states(), workers()) == (["complete"], {})


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_pauses_even_a_script_that_then_exits_cleanly(number):
    with background("run", script_spec("signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\n" + GATED)) as driver:
        halfway()
        driver.send_signal(number)
        assert driver.wait(60) == 128 + number
    assert (states(), workers()) == (["paused"], {})


@pytest.mark.cold
def test_under_nohup_a_closed_terminal_stops_nothing():
    with background("run", script_spec(GATED, sweep={"trials": 2}), on_hangup=signal.SIG_IGN) as driver:
        halfway()
        os.killpg(driver.pid, signal.SIGHUP)
        Path("go").touch()
        assert driver.wait(60) == 0
    assert [(trial.state, trial.attempts) for trial in trials()] == [("complete", 1)] * 2


@pytest.mark.parametrize("failures", [0, 1], ids=["at once", "after a failed takeover"])
def test_a_result_that_was_finished_but_not_stored_is_picked_up(monkeypatch, failures):
    save = StudyChange.save
    errors = [StoreUnavailable("down")] * failures

    def save_or_fail(*arguments):
        if errors:
            raise errors.pop()
        save(*arguments)

    monkeypatch.setattr(StudyChange, "save", save_or_fail)
    with background("run", script_spec(GATED, sweep=ONE)):
        halfway()
        with contextlib.closing(sqlite3.connect("sweeps/sweeper.db", timeout=60)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            Path("go").touch()
            wait_for(lambda: not workers())
            os.kill(sweeper.open_study("demo").status()["drivers"][0]["pid"], signal.SIGKILL)
    assert trials()[0].value is None
    cli("run", "demo.yaml")
    (trial,) = trials()
    assert (trial.state, trial.attempts, trial.value) == ("complete", 1, trial.params["x"])


@pytest.mark.parametrize(
    ("body", "limit", "state", "words"),
    [
        ("time.sleep(300)", {"stall_timeout": "1s"}, "failed", "stall_timeout"),
        (
            "while True: print('busy'); time.sleep(0.1)",
            {"stall_timeout": "2s", "trial_timeout": "4s"},
            "stopped",
            "trial_timeout",
        ),
        ("raise MemoryError", {}, "oom", "ran out of memory"),
        ("os.kill(os.getpid(), signal.SIGKILL)", {}, "failed", "killed 10 times"),
    ],
)
def test_a_trial_that_hangs_or_cannot_go_on_is_ended_with_the_reason(body, limit, state, words):
    cli("run", script_spec(body, sweep=ONE | limit), code=1)
    assert (trials()[0].state, workers()) == (state, {}) and words in trials()[0].reason


def test_timeout_pauses_the_run():
    assert "sweep.timeout" in cli("run", script_spec(GATED, sweep={"timeout": "1s"})).stdout
    assert states() == ["paused"]


def test_a_failure_between_successes_does_not_halt():
    cli(
        "run",
        script_spec(
            "assert x % 3 == 0\n" + BOWL,
            search={"x": list(range(7))},
            sweep={"trials": 7, "start_from": [{"x": x} for x in range(7)]},
        ),
    )
    assert states() == ["complete", "failed", "failed"] * 2 + ["complete"]


def test_a_30_second_sqlite_lock_stops_no_training_and_loses_no_result():
    with background("run", script_spec(GATED + "Path('trained').touch()")) as driver:
        halfway()
        with contextlib.closing(sqlite3.connect("sweeps/sweeper.db", timeout=60)) as lock:
            lock.execute("BEGIN EXCLUSIVE")
            Path("go").touch()
            time.sleep(30)
            assert Path("trained").exists()
        assert driver.wait(60) == 0
    assert [(trial.state, trial.attempts) for trial in trials()] == [("complete", 1)] * 3


def test_a_postgres_outage_longer_than_the_lease_costs_no_work_and_the_password_appears_nowhere(postgres_server):
    url = postgres_server.new_database()
    spec = script_spec("print(os.environ)\n" + GATED, sweep={"trials": 2}, wandb={})
    with contextlib.ExitStack() as stack:
        drivers = [
            stack.enter_context(background("run", spec, SWEEPER_STORAGE=url, SWEEPER_LEASE_SECONDS="6"))
            for _ in range(2)
        ]
        halfway(2, url)
        postgres_server.stop()
        try:
            Path("go").touch()
            wait_for(lambda: not workers() and "Training goes on" in Path("driver.log").read_text())
            assert postgres.PASSWORD not in cli("status", "demo", "--storage", url, code=1).output
            time.sleep(3)
        finally:
            postgres_server.start()
        assert [driver.wait(60) for driver in drivers] == [0, 0]
    assert [(trial.state, trial.attempts) for trial in trials(storage=url)] == [("complete", 1)] * 2
    assert postgres.PASSWORD not in sweeper.open_study("demo", url).record().dumps()
    assert not [
        path for path in Path().rglob("*") if path.is_file() and postgres.PASSWORD.encode() in path.read_bytes()
    ]


def test_eight_drivers_on_an_empty_database_finish_exactly_200_distinct_trials(storage):
    spec = script_spec(
        "open('ran', 'a').write(f'{x}\\n')\nsweeper.report_metrics(1, eval_loss=x)", sweep={"trials": 200}
    )
    with contextlib.ExitStack() as stack:
        drivers = [stack.enter_context(background("run", spec, "--storage", storage)) for _ in range(8)]
        assert [driver.wait(400) for driver in drivers] == [0] * 8, Path("driver.log").read_text()
    stored = trials(storage=storage)
    assert [(trial.number, trial.state, trial.value) for trial in stored] == [
        (n, "complete", stored[n].params["x"]) for n in range(200)
    ]
    assert sorted(map(float, Path("ran").read_text().split())) == sorted({trial.value for trial in stored})
    assert len({trial.owner for trial in sweeper.open_study("demo", storage).snapshot().trials}) > 1


def test_two_drivers_never_share_a_gpu(monkeypatch):
    pretend_gpus(monkeypatch, 3)
    spec = script_spec(GATED, resources={}, sweep={"trials": 6})
    with background("run", spec, "--set", "resources.devices=[0, 1]") as first:
        halfway(2)
        with background("run", spec) as second:
            halfway(3)
            wait_for(lambda: "Waiting for gpu:1" in Path("driver.log").read_text())
            assert sorted(process.environ()["CUDA_VISIBLE_DEVICES"] for process in keepers()) == ["0", "1", "2"]
            Path("go").touch()
            assert (first.wait(60), second.wait(60)) == (0, 0)
    assert [(trial.state, trial.attempts) for trial in trials()] == [("complete", 1)] * 6


def test_a_driver_that_wakes_after_losing_its_lease_overwrites_nothing(postgres_server):
    url = postgres_server.new_database()
    spec = script_spec(GATED.replace("eval_loss=x)", "eval_loss=float(os.environ['SCORE']))"), sweep=ONE)
    shared = {"SWEEPER_STORAGE": url, "SWEEPER_LEASE_SECONDS": "4"}
    with background("run", spec, SCORE="0.1", **shared) as frozen:
        halfway(1, url)
        frozen.send_signal(signal.SIGSTOP)
        with background("run", spec, SCORE="0.2", **shared) as other:
            wait_for(lambda: trials(storage=url)[0].attempts == 2)
            frozen.send_signal(signal.SIGCONT)
            wait_for(lambda: "taken over" in Path("driver.log").read_text())
            Path("go").touch()
            assert (frozen.wait(60), other.wait(60)) == (0, 0)
    assert [(trial.value, trial.attempts) for trial in trials(storage=url)] == [(0.2, 2)]


def test_sqlite_in_use_on_another_host_is_refused_with_the_alternative():
    cli("run", script_spec())
    with sweeper.open_study("demo").store.change() as change:
        change.save_driver(DriverRecord("other", "node7", "another machine", 1, 0, expires=time.time() + 600))
    message = cli("run", "demo.yaml", "--trials", 4, code=2).stderr
    assert "node7" in message and "PostgreSQL" in message


@contextlib.contextmanager
def small_disk(size):
    Path("sweeps").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", "sweeps"], capture_output=True
    ).returncode:
        pytest.skip("mounting a small filesystem needs root")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", "sweeps"], check=True)


def fill_disk():
    with contextlib.suppress(OSError), Path("sweeps/ballast").open("wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))


def test_a_full_disk_pauses_the_study_and_corrupts_nothing():
    with small_disk("16m"), background("run", script_spec(GATED, wandb={})) as driver:
        halfway()
        fill_disk()
        Path("go").touch()
        assert driver.wait(90) == 1
        assert "is full. Nothing is lost" in Path("driver.log").read_text() and not workers()
        Path("sweeps/ballast").unlink()
        cli("run", "demo.yaml")
        assert [(trial.state, trial.value) for trial in trials()] == [
            ("complete", trial.params["x"]) for trial in trials()
        ]
        assert len(trials()) == 3


def test_a_report_survives_the_death_of_the_driver_that_was_taking_its_trial_over(monkeypatch):
    spec = script_spec(RESUMABLE, resumable=True, sweep={"trials": 1})
    folder = StudyFolder(Path("sweeps/demo")).trial(0)
    with background("run", spec, STEP_SECONDS="300") as driver:
        wait_for(workers)
        driver.kill()
    wait_for(lambda: not workers())
    # As if the script had reported and saved just before, with no driver to hear it.
    loss = (trials()[0].params["x"] - 0.3) ** 2 + 3**-0.25
    Channel(folder.attempt(1), speaks=True).send(Evaluation(0.125, {"eval_loss": loss}))
    (folder.script_checkpoint / "state").write_text("2 3")

    def die(*arguments):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Claims, "save", die)
        sweeper.run(spec)
    trial = sweeper.run(spec).best()
    assert scores_of(trial) == resumable_history(trial)
