"""Why a worker died, from what it left behind."""

import contextlib
import re
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sweeper import launchers
from sweeper.errors import redact
from sweeper.protocol import messages
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Failure, FailureKind

LOW_DISK_BYTES = 4 * 2**20
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1}
_BY_TORCHRUN: dict[int, int] = {signal.SIGKILL: 1, signal.SIGTERM: 2}
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|CUDA out of memory|^MemoryError|can't allocate memory", re.MULTILINE)
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")
_LAUNCHERS_OWN = re.compile(r"ChildFailedError|CalledProcessError|SignalException|ProcessExitedException")
_SIGNAL_NAMED = re.compile(r"got signal: (\d+)|died with <Signals\.\w+: (\d+)>|terminated with signal (SIG\w+)")


@dataclass(frozen=True)
class Crash:
    kind: Literal["killed"] | FailureKind
    message: str
    log: Path


def exit_status(worker: AttemptFolder) -> int | None:
    """None unless the command ended on its own."""
    try:
        return int(worker.exit_status.read_text())
    except (OSError, ValueError):
        return None


def tail(path: Path, lines: int, start: int = 0) -> str:
    try:
        with path.open("rb") as log:
            log.seek(max(start, path.stat().st_size - 16_000))
            text = log.read().decode(errors="replace")
    except OSError:
        return ""
    last = [line for line in text.splitlines() if line.strip()][-lines:]
    return "\n".join(redact(line)[:300] for line in last)  # once it is cut, a password may no longer look like one


def disk_is_full(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return shutil.disk_usage(path).free < LOW_DISK_BYTES
    return False


def of_ranks(attempt: AttemptFolder, worker: AttemptFolder, kernel_killed: bool) -> Crash:
    """`worker` is the folder of the first attempt that this worker served."""
    log, status = attempt.trial.log(), exit_status(worker)
    kernel_killed |= bool(launchers.OOM_KILL.search(tail(worker.launcher_log, 9)))
    signalled = {rank: -code for rank, code in _exit_codes(tail(worker.launcher_log, 400)).items() if code < 0}
    found = (messages.read(path, Failure) for path in attempt.failures())
    # The peers of a rank that dies fail too, a moment later, over the lost connection.
    failures = sorted(filter(None, found), key=lambda failure: (failure.kind == "error", failure.time))
    if failures and failures[0].kind in ("scorer_failed", "scorer_changed"):
        return Crash(failures[0].kind, failures[0].message, log)
    if failures and failures[0].kind != "error":
        return Crash(
            failures[0].kind, f"rank {failures[0].rank}: {failures[0].message}", attempt.trial.log(failures[0].rank)
        )
    own = [failure for failure in failures if not _LOST_PEER.search(failure.message)]
    if own:
        return Crash("error", f"rank {own[0].rank}: {own[0].message}", attempt.trial.log(own[0].rank))
    # torchrun ends the other ranks, if need be with SIGKILL. It lists the first to fail last, as the root cause.
    first_to_last = list(signalled.items())[::-1]
    for rank, number in sorted(first_to_last, key=lambda item: _BY_TORCHRUN.get(item[1], 0)):
        if number != signal.SIGTERM or not failures:
            return _by_signal(f"rank {rank}", number, attempt.trial.log(rank), kernel_killed)
    if status is None or status < 0 or failures or "Received " in tail(worker.launcher_log, 400):
        return _by_signal("the worker", -status if status and status < 0 else signal.SIGKILL, log, kernel_killed)
    where = log if log.exists() else worker.launcher_log
    return Crash("error", f"the ranks exited without a result:\n{tail(where, 5)}", where)


def of_script(attempt: AttemptFolder, worker: AttemptFolder, kernel_killed: bool) -> Crash:
    log, status = attempt.trial.log(), exit_status(worker)
    kernel_killed |= bool(launchers.OOM_KILL.search(tail(log, 9)))
    if status is None:
        return Crash("killed", "the launcher was killed", log)
    if status < 0 or status - 128 in _FROM_OUTSIDE:  # the latter is how a shell reports it
        return _by_signal("the script", -status if status < 0 else status - 128, log, kernel_killed)
    recent = re.split(r"^sweeper: Trial .*", tail(log, 400), flags=re.MULTILINE)[-1]  # of this attempt alone
    if "No space left on device" in tail(log, 3):
        return Crash("disk", "no space is left", log)
    # A script's own torchrun ends with a summary that hides the rank's error above it.
    raised = re.findall(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", recent, re.MULTILINE)
    raised = [line for line in raised if not _LAUNCHERS_OWN.search(line)]
    own, codes = [line for line in raised if not _LOST_PEER.search(line)], _exit_codes(recent)
    # torchrun ends the other ranks with SIGTERM, unless they fail first over the lost connection.
    failed = [rank for rank, code in codes.items() if code > 0]
    for rank, code in sorted(codes.items(), key=lambda item: item[1] == -signal.SIGTERM):
        if code < 0 and not own and (raised or not failed):
            return _by_signal(f"rank {rank}", -code, log, kernel_killed)
    if not own and (named := _SIGNAL_NAMED.search(recent)):
        number = signal.Signals[named[3]] if named[3] else int(named[1] or named[2])
        return _by_signal("the script", number, log, kernel_killed)
    last = (own or raised or [f"rank {rank} exited with code {codes[rank]}" for rank in failed] or [tail(log, 1)])[-1]
    kind: Literal["memory", "error"] = "memory" if _OUT_OF_MEMORY.search(last) else "error"
    return Crash(kind, f"the script exited with code {status}: {last}".removesuffix(": "), log)


def _exit_codes(summary: str) -> dict[int, int]:
    """By rank, from what torchrun prints when one has failed."""
    return {int(rank): int(code) for rank, code in re.findall(r"rank\s*: (\d+) .*\n\s*exitcode\s*: (-?\d+)", summary)}


def _by_signal(who: str, number: int, log: Path, kernel_killed: bool) -> Crash:
    if number == signal.SIGKILL and kernel_killed:
        return Crash("memory", f"the kernel killed {who} for using too much memory", log)
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return Crash("killed" if number in _FROM_OUTSIDE else "error", f"{who} died of {name}", log)
