"""Calls a user's scorer in a process of its own, where it may hang or crash without taking a trial along."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from sweeper.errors import ScorerFailed, redact
from sweeper.protocol.examples import Question
from sweeper.protocol.messages import HUB_OFFLINE_VARIABLE
from sweeper.spec.settings import Measure

# A judge model must not take itself for one of the trial's ranks.
_OF_RANKS = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(TORCHELASTIC|ACCELERATE|FSDP)_.*")
_MOST_SHOWN = 1500  # characters of a traceback


def call(
    name: str,
    measure: Measure,
    workdir: Path,
    questions: Sequence[Question],
    runs: Sequence[list[str]],
    alive: Callable[[], None],
) -> tuple[list[list[float]], str]:
    """The scores of each run of answers, and a digest of the scorer's code."""
    asked = [question.to_json() for question in questions]
    given = {
        "scorer": measure.scorer,
        "seconds": measure.timeout,
        "workdir": str(workdir),
        "runs": runs,
        "questions": asked,
    }
    with tempfile.TemporaryDirectory(prefix="sweeper-scorer-") as folder:
        request, result, trace, output = (Path(folder, each) for each in ("request", "result", "trace", "output"))
        request.write_text(json.dumps(given))
        trace.touch()
        status = _run([str(request), str(result), str(trace)], output, alive)
        print(redact(output.read_text(errors="replace")), end="", file=sys.stderr, flush=True)
        if result.exists():
            found = json.loads(result.read_text())
            return found["scores"], found["source"]
        raise ScorerFailed(f"The scorer {measure.scorer} of metrics.{name} {_account(measure, status, trace)}")


def _run(arguments: list[str], output: Path, alive: Callable[[], None]) -> int:
    variables = {name: value for name, value in os.environ.items() if not _OF_RANKS.fullmatch(name)}
    if HUB_OFFLINE_VARIABLE in variables:
        variables["HF_HUB_OFFLINE"] = variables[HUB_OFFLINE_VARIABLE]
    with output.open("wb") as log:
        command = [sys.executable, "-P", "-u", "-m", "sweeper.metrics.scorer_process", *arguments]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables, process_group=0
        )
    with process:
        try:
            while process.poll() is None:
                alive()
                time.sleep(0.01)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
    return process.returncode


def _account(measure: Measure, status: int, trace: Path) -> str:
    what, _, rest = redact(trace.read_text(errors="replace")).strip().partition("\n")
    if what.startswith("Timeout"):  # faulthandler's, which lists the latest call first
        frames = "\n".join(
            line for line in rest.splitlines() if not re.search(r"scorer_process|runpy|^Thread|^$", line)
        )
        return f"ran past its timeout ({measure.timeout:g}s). It was at:\n{frames[-_MOST_SHOWN:]}"
    if status < 0 or not what:
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with code {status}"
        return f"{how}.\n{rest[:_MOST_SHOWN]}".strip()
    return f"{what}\n{rest[-_MOST_SHOWN:]}".strip()
