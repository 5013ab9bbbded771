"""Calls a user's scorer in a process of its own, where it may hang or crash without taking a trial along.

The scorer can undo anything inside its process, so the time limit is kept here. The trials' supervisor stands between
the two processes, and ends all that the scorer started, also when this process is killed.
"""

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from sweeper.errors import ScorerFailed, redact
from sweeper.metrics.late_imports import LateImports
from sweeper.metrics.scorer_process import TRACE_SIGNAL, CallFolder, CallRequest
from sweeper.protocol.examples import Question
from sweeper.protocol.messages import HUB_OFFLINE_VARIABLE
from sweeper.spec.settings import Measure

# A judge model must not take itself for one of the trial's ranks.
_OF_RANKS = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(TORCHELASTIC|ACCELERATE|FSDP)_.*")
_MOST_SHOWN = 1500  # characters of a traceback
_SUPERVISOR = Path(__file__).parents[1] / "launchers" / "supervisor.py"
_CALL_VARIABLE = "SWEEPER_SCORER_CALL"  # marks the processes of one call
_TRACE_SECONDS = 2  # how long a scorer that is out of time may take to say where it was
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class CallResult:
    scores: list[list[float]]  # for each run of answers
    source: str  # a digest of the scorer's module, and of the user's modules that are imported with it
    late_imports: LateImports


def call(
    name: str,
    measure: Measure,
    workdir: Path,
    questions: Sequence[Question],
    runs: Sequence[list[str]],
    alive: Callable[[], None],
) -> CallResult:
    """Returns the scorer's scores for each run of answers, or raises `ScorerFailed`. It calls `alive` as it waits."""
    assert measure.scorer is not None
    request = CallRequest(
        scorer=measure.scorer,
        workdir=str(workdir),
        runs=list(runs),
        questions=[question.to_json() for question in questions],
        started=time.time(),
    )
    with tempfile.TemporaryDirectory(prefix="sweeper-scorer-") as path:
        folder = CallFolder(Path(path))
        folder.request.write_text(json.dumps(vars(request)))
        for file in (folder.trace, folder.progress, folder.imports):
            file.touch()
        is_in_time = _run(folder, measure.timeout, alive)
        print(redact(folder.output.read_text(errors="replace")), end="", file=sys.stderr, flush=True)
        subject = f"The scorer {measure.scorer} of metrics.{name}"
        if not is_in_time:
            raise ScorerFailed(f"{subject} {_describe_timeout(folder, measure.timeout)}")
        if not folder.result.exists():
            raise ScorerFailed(f"{subject} {_describe_failure(folder)}")
        result = json.loads(folder.result.read_text())
        return CallResult(result["scores"], result["source"], LateImports.read(folder.imports))


def _run(folder: CallFolder, timeout: float, alive: Callable[[], None]) -> bool:
    """Runs the scorer until none of its processes is left, and returns whether it kept to its time."""
    scorer = [sys.executable, "-P", "-u", "-m", "sweeper.metrics.scorer_process", str(folder.path)]
    command = [sys.executable, "-P", str(_SUPERVISOR), str(folder.exit_status), "0", *scorer]
    with folder.output.open("wb") as log:
        supervisor = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=_environment(folder), process_group=0
        )
    try:
        with supervisor:  # leaving closes the pipe, at which the supervisor ends the whole tree
            is_in_time = _wait(supervisor, folder, timeout, alive)
            if not is_in_time:
                _ask_for_trace(supervisor)
    finally:
        if supervisor.returncode != 0 or sys.platform != "linux":  # only on Linux can a supervisor adopt orphans
            _kill_marked(str(folder.path), supervisor.pid)
    return is_in_time


def _environment(folder: CallFolder) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not _OF_RANKS.fullmatch(name)}
    if HUB_OFFLINE_VARIABLE in variables:
        variables["HF_HUB_OFFLINE"] = variables[HUB_OFFLINE_VARIABLE]
    variables[_CALL_VARIABLE] = str(folder.path)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:  # in a cluster, SIGTERM only warns of pre-emption
        variables["SWEEPER_NOTICE"] = str(folder.notice)
    return variables


def _wait(supervisor: subprocess.Popen[bytes], folder: CallFolder, timeout: float, alive: Callable[[], None]) -> bool:
    """Waits for the supervisor to end, and returns whether the scorer kept to its time.

    The import and each run of answers have `timeout` seconds. The scorer's process marks the start of each.
    """
    marks_seen = 0
    deadline = math.inf
    while supervisor.poll() is None:
        now = time.monotonic()
        marks = folder.progress.stat().st_size
        if marks > marks_seen:
            marks_seen = marks
            deadline = now + timeout
        if now > deadline:
            return folder.result.exists() or folder.exit_status.exists()
        alive()
        time.sleep(_POLL_SECONDS)
    return True


def _ask_for_trace(supervisor: subprocess.Popen[bytes]) -> None:
    """Has the scorer write down where it is and die, and gives it a moment for that."""
    with contextlib.suppress(psutil.Error, ValueError, subprocess.TimeoutExpired):
        children = psutil.Process(supervisor.pid).children()
        scorer = min(children, key=lambda child: (child.create_time(), child.pid))  # any other is an adopted orphan
        scorer.send_signal(TRACE_SIGNAL)
        supervisor.wait(_TRACE_SECONDS)


def _kill_marked(marker: str, supervisor_pid: int) -> None:
    """Kills every process of a call but its supervisor, which after Ctrl-C may still be at work."""
    has_killed = True
    while has_killed:
        has_killed = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.pid != supervisor_pid and process.environ().get(_CALL_VARIABLE) == marker:
                    process.kill()
                    has_killed = True


def _describe_timeout(folder: CallFolder, timeout: float) -> str:
    """Returns the rest of a sentence about a scorer that ran out of time, and then where it was."""
    lines = redact(folder.trace.read_text(errors="replace")).splitlines()
    frames = [line for line in lines if line.startswith("  File") and not re.search("scorer_process|runpy", line)]
    description = f"ran past its timeout ({timeout:g}s)."
    if frames:  # the latest call comes first, and the main thread last
        description += " It was at:\n" + "\n".join(frames)[-_MOST_SHOWN:]
    return description


def _describe_failure(folder: CallFolder) -> str:
    """Returns the rest of a sentence about a scorer that ended without a result, and then its traceback."""
    trace = redact(folder.trace.read_text(errors="replace")).strip()
    first_line, _, frames = trace.partition("\n")
    try:
        status = int(folder.exit_status.read_text())
    except (OSError, ValueError):
        return "was ended by a signal to the process that supervises it."
    if status < 0:
        return f"died of {signal.Signals(-status).name}.\n{frames[:_MOST_SHOWN]}".strip()
    if not first_line:
        return f"exited with code {status}."
    return f"{first_line}\n{frames[-_MOST_SHOWN:]}".strip()
