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
from typing import Any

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
_MOST_OF_AN_ANSWER = 200  # characters
_MOST_PLACES = 5
# The `trainer_state` for held-out answers. It never changes, or a trial's scores could not be compared.
AT_THE_END = {"global_step": 1, "max_steps": 1, "epoch": 1.0}


@dataclass(frozen=True)
class CallResult:
    scores: list[list[Any]]  # for each run of answers
    source: str  # a digest of the scorer's module, and of the user's modules that are imported with it
    late_imports: LateImports


def call(
    name: str,
    measure: Measure,
    workdir: Path,
    questions: Sequence[Question],
    runs: Sequence[list[Any]],
    alive: Callable[[], None],
) -> CallResult:
    """Returns the scorer's scores for each run of answers, or raises `ScorerFailed`. It calls `alive` as it waits."""
    with contextlib.closing(ScorerProcess(name, measure, workdir, alive, stays=False)) as process:
        result = process.ask(questions, runs, columns_of(questions), AT_THE_END)
        return CallResult(result["scores"], result["source"], LateImports.read(process.folder.imports))


def columns_of(questions: Sequence[Question]) -> list[str]:
    return list(dict.fromkeys(name for question in questions for name in question.columns))


class ScorerProcess:
    """One metric's process, which starts at the first request. If it `stays`, it answers more until it is closed."""

    def __init__(self, name: str, measure: Measure, workdir: Path, alive: Callable[[], None], stays: bool) -> None:
        self.name = name
        self.measure = measure
        self.workdir = workdir
        self.alive = alive
        self.stays = stays
        self.supervisor: subprocess.Popen[bytes] | None = None
        self.output_shown = 0  # bytes
        self.temporary = tempfile.TemporaryDirectory(prefix="sweeper-scorer-")
        self.folder = CallFolder(Path(self.temporary.name))
        for file in (self.folder.trace, self.folder.progress, self.folder.imports, self.folder.output):
            file.touch()
        os.mkfifo(self.folder.bell)
        self.bell = self.folder.bell.open("r+b", buffering=0)  # for reading too, so that neither side waits to open it

    def ask(
        self, questions: Sequence[Question], runs: Sequence[list[Any]], columns: list[str], state: dict[str, float]
    ) -> dict[str, Any]:
        """Returns the content of the result's file. After a `ScorerFailed`, the process is gone."""
        measure = self.measure
        request = CallRequest(
            function=measure.function,
            is_reward=measure.reward is not None,
            is_minimised=measure.direction == "minimize",
            kind=measure.kind,
            extract=measure.extract,
            workdir=str(self.workdir),
            timeout=measure.timeout,
            runs=list(runs),
            questions=[question.to_json() for question in questions],
            columns=columns,
            trainer_state=state,
            started=time.time(),
            stays=self.stays,
        )
        self.folder.result.unlink(missing_ok=True)
        self.folder.request.write_text(json.dumps(vars(request)))
        is_in_time = self._run()
        self._show_output()
        if not is_in_time:
            raise self._failure(_describe_timeout(self.folder, measure.timeout), questions)
        if not self.folder.result.exists():
            raise self._failure(_describe_failure(self.folder), questions)
        return dict(json.loads(self.folder.result.read_text()))

    def _run(self) -> bool:
        """Has the request answered, and returns whether the scorer kept to its time."""
        if self.supervisor is None:
            self.supervisor = _start(self.folder)
            deadline = math.inf  # Python's own start is not the scorer's time
        else:
            self.bell.write(b".")
            deadline = time.monotonic() + self.measure.timeout
        is_in_time = self._wait(self.supervisor, deadline)
        if not is_in_time:
            _ask_for_trace(self.supervisor)
        if not (self.stays and is_in_time and self.folder.result.exists()):
            self._end()
        return is_in_time

    def _wait(self, supervisor: subprocess.Popen[bytes], deadline: float) -> bool:
        """The import and each run of answers have `timeout` seconds. The scorer's process marks the start of each."""
        folder = self.folder
        marks_seen = 0
        while supervisor.poll() is None and not (self.stays and folder.result.exists()):
            now = time.monotonic()
            marks = folder.progress.stat().st_size
            if marks > marks_seen:
                marks_seen = marks
                deadline = now + self.measure.timeout
            if now > deadline:
                return folder.result.exists() or folder.exit_status.exists()
            self.alive()
            time.sleep(_POLL_SECONDS)
        return True

    def _end(self) -> None:
        """Returns once none of the scorer's processes is left."""
        supervisor = self.supervisor
        if supervisor is None:
            return
        self.supervisor = None
        try:
            supervisor.communicate()  # closes its pipe, at which it ends the whole tree
        finally:
            if supervisor.returncode != 0 or sys.platform != "linux":  # only on Linux can a supervisor adopt orphans
                _kill_marked(str(self.folder.path), supervisor.pid)

    def close(self) -> None:
        with self.temporary, self.bell:
            self._end()

    def _show_output(self) -> None:
        with self.folder.output.open("rb") as output:
            output.seek(self.output_shown)
            new = output.read()
        self.output_shown += len(new)
        print(redact(new.decode(errors="replace")), end="", file=sys.stderr, flush=True)

    def _failure(self, what: str, questions: Sequence[Question]) -> ScorerFailed:
        lines = [f"{subject_of(self.name, self.measure)} {what}"]
        places = list(dict.fromkeys(question.place for question in questions if question.place))
        if self.folder.culprit.exists():
            place, answer = json.loads(self.folder.culprit.read_text())
            lines.append(redact(f"It does so on {place}, with the answer {answer[:_MOST_OF_AN_ANSWER]}"))
        elif places and not what.startswith(("returned", "takes", "was not found")):
            more = ", ..." if len(places) > _MOST_PLACES else "."
            lines.append(f"It was given answers to {', '.join(places[:_MOST_PLACES])}{more}")
        if self.measure.reward and "string indices" in what and isinstance(questions[0].given, str):
            lines.append("The prompts are text, so the completions are too. For messages, set data.format: chat.")
        return ScorerFailed("\n".join(lines))


def subject_of(name: str, measure: Measure) -> str:
    """Returns the words with which a sentence about a metric's function begins."""
    if measure.reward:
        return f"The reward function {measure.reward} of metrics.{name}"
    if measure.scorer:
        return f"The scorer {measure.scorer} of metrics.{name}"
    return f"The metric {name}"


def _start(folder: CallFolder) -> subprocess.Popen[bytes]:
    scorer = [sys.executable, "-P", "-u", "-m", "sweeper.metrics.scorer_process", str(folder.path)]
    command = [sys.executable, "-P", str(_SUPERVISOR), str(folder.exit_status), "0", *scorer]
    with folder.output.open("ab") as log:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=_environment(folder), process_group=0
        )


def _environment(folder: CallFolder) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not _OF_RANKS.fullmatch(name)}
    if HUB_OFFLINE_VARIABLE in variables:
        variables["HF_HUB_OFFLINE"] = variables[HUB_OFFLINE_VARIABLE]
    variables[_CALL_VARIABLE] = str(folder.path)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:  # in a cluster, SIGTERM only warns of pre-emption
        variables["SWEEPER_NOTICE"] = str(folder.notice)
    return variables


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
