"""Runs sweeper as a user does, with scripts for trials that take milliseconds."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
from click.testing import CliRunner

import sweeper
from sweeper.cli import main
from tests.support import warm

ROOT = Path(__file__).parents[2]
SWEEPER = [sys.executable, "-m", "sweeper"]

BOWL = """
for progress in (0.125, 0.25, 0.5, 1.0):
    if not sweeper.report_metrics(progress, eval_loss=(x - 0.3) ** 2 + 1 / progress):
        break
"""
# Trials run until the test creates the file `go`.
GATED = """
sweeper.report_metrics(0.5, eval_loss=x + 1)
while not Path("go").exists():
    time.sleep(0.02)
sweeper.report_metrics(1.0, eval_loss=x)
"""
# Put before a script: it holds the first free `seat` of its GPU for as long as it lives, by a lock of its own.
SEATED = """
import fcntl, itertools
for seat in itertools.count():
    seat_file = open(f"seat-{os.environ['CUDA_VISIBLE_DEVICES']}-{seat}", "a")
    try:
        fcntl.flock(seat_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        break
    except BlockingIOError:
        pass
"""
# It saves at each report, and notes each sixteenth that it trains. Scores add up, so a lost or repeated step shows.
RESUMABLE = """
saved, own = sweeper.checkpoint_dir() / "state", Path(os.environ["SWEEPER_TRIAL_DIR"])
step, total = map(int, saved.read_text().split()) if saved.exists() else (0, 0)
while step < 16:
    time.sleep(float(os.environ.get("STEP_SECONDS", "0")))
    step, total = step + 1, total + step + 1
    with open("trained", "a") as log:
        log.write(os.environ["SWEEPER_TRIAL"] + "\\n")
    if step % 2 == 0:
        goes_on = sweeper.report_metrics(step / 16, eval_loss=(x - 0.3) ** 2 + total**-0.25)
        (own / "state").write_text(f"{step} {total}")
        (own / "state").replace(saved)
        if not goes_on:
            break
"""


def resumable_history(trial):
    """What that script reports when nothing stops it."""
    steps = range(2, round(16 * trial.progress) + 1, 2)
    return [
        {"progress": n / 16, "eval_loss": (trial.params["x"] - 0.3) ** 2 + (n * (n + 1) // 2) ** -0.25} for n in steps
    ]


def scores_of(trial):
    return [{name: point[name] for name in ("progress", "eval_loss")} for point in trial.history]


def trials_worth():
    """By that script's own count."""
    return len(Path("trained").read_text().split()) / 16


def script_spec(body=BOWL, name="demo", **sections):
    """Writes a script and its spec into the current folder, and returns the spec's path."""
    header = "import os, signal, subprocess, sys, time\nfrom pathlib import Path\n"
    header += "import sweeper\nx = sweeper.params().get('x')\n"
    Path(f"{name}.py").write_text(header + textwrap.dedent(body))
    spec = {"command": [sys.executable, f"{name}.py"], "search": {"x": {"low": 0.0, "high": 1.0}}}
    spec |= {"wandb": {"mode": "disabled"}, "resources": {"devices": "cpu"}, **sections}
    sweep = sections.get("sweep", {})
    spec["sweep"] = sweep if "budget" in sweep else {"trials": 3, "pruner": "none"} | sweep
    return write_spec(spec, name)


def write_spec(spec, name="spec"):
    Path(f"{name}.yaml").write_text(json.dumps(spec, indent=1))
    return f"{name}.yaml"


def cli(*arguments, code=0, input=None):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False, input=input)
    assert result.exit_code == code, result.output
    return result


def cli_json(*arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(cli(*arguments, "--json").stdout, parse_constant=refuse)


class Driver(subprocess.Popen):
    def send_signal(self, number):
        if number in (signal.SIGSTOP, signal.SIGCONT):  # a stub cannot pass a stop on
            warm.behind(self).send_signal(number)
        else:
            super().send_signal(number)


@contextlib.contextmanager
def background(*arguments, log="driver.log", on_hangup=signal.SIG_DFL, **variables):
    with Path(log).open("ab") as output:
        process = Driver(
            [*SWEEPER, *map(str, arguments)],
            stdout=output,
            stderr=output,
            env=os.environ | variables,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, on_hangup),  # the tests may themselves run under nohup
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        wait_for(lambda: warm.fork_of(process) is None)  # the next driver looks whether this one is alive


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(sweeper.SweeperError, IndexError):
            if found := condition():
                return found
        time.sleep(0.02)
    log = Path("driver.log")
    raise AssertionError(f"waited {seconds} s in vain\n{log.read_text() if log.exists() else ''}")


def trials(name="demo", storage=None):
    return sweeper.open_study(name, storage).trials()


def states(name="demo", storage=None):
    return [trial.state for trial in trials(name, storage)]


def workers():
    """Every process of the studies under the current folder, with its environment."""
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            variables = process.environ()
            if variables.get("SWEEPER_ATTEMPT", "").startswith(f"{Path.cwd()}/"):
                found[process] = variables
    return found


def events(trial_folder, attempt=1):
    path = Path(trial_folder) / f"attempt-{attempt}" / "events.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def request_of(trial_folder):
    return json.loads(Path(trial_folder, "attempt-1", "request.json").read_text())


def pretend_gpus(monkeypatch, count):
    """An nvidia-smi that lists GPUs, which is all that the driver and a script ever see of them."""
    folder = Path("bin").absolute()
    folder.mkdir()
    lines = "".join(f"echo '{index}, GPU-{index}abc, Pretend 80GB, 81920, 9.0'\n" for index in range(count))
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SWEEPER_LOCK_DIR", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
