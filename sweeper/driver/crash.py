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
_BY_TORCHRUN: dict[int, int] = {signal.SIGKILL: 1, signal.SIGTERM: 2}  # higher for what torchrun is likelier to send
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|CUDA out of memory|^MemoryError|can't allocate memory", re.MULTILINE)
# On a full GPU its libraries fail in many words. So does a second process on one that is in exclusive mode.
_OF_THE_GPU = re.compile(r"cuda|cublas|cudnn|out of memory|resource.?exhausted|unable to find an engine", re.IGNORECASE)
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")
_LAUNCHERS_OWN = re.compile(r"ChildFailedError|CalledProcessError|SignalException|ProcessExitedException")
_SIGNAL_NAMED = re.compile(r"got signal: (\d+)|died with <Signals\.\w+: (\d+)>|terminated with signal (SIG\w+)")
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", re.MULTILINE)
_END_OF_ATTEMPT = re.compile(r"^sweeper: Trial .*", re.MULTILINE)  # the line that the driver adds to a trial's log


@dataclass(frozen=True)
class Crash:
    kind: Literal["killed"] | FailureKind
    message: str
    log: Path

    @property
    def may_come_from_a_neighbour(self) -> bool:
        """Tells whether another process on the same GPU could have caused it."""
        return self.kind == "memory" or (self.kind == "error" and bool(_OF_THE_GPU.search(self.message)))


def exit_status(worker: AttemptFolder) -> int | None:
    """Returns the command's exit status, or None unless it ended on its own."""
    try:
        return int(worker.exit_status.read_text())
    except (OSError, ValueError):
        return None


def tail(path: Path, lines: int, start: int = 0) -> str:
    """Returns a log's last lines that are not blank, without passwords, and from no earlier than byte `start`."""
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
    """Returns why the built-in trainer died. `worker` is the folder of the first attempt that its worker served."""
    log = attempt.trial.log()
    status = exit_status(worker)
    kernel_killed |= _tells_of_an_oom_kill(worker.launcher_log)
    launcher_output = tail(worker.launcher_log, 400)
    failures = _failures(attempt)
    if crash := _by_a_ranks_account(attempt, failures):
        return crash
    if death := _first_signalled(launcher_output, any_failed=bool(failures)):
        rank, number = death
        return _by_signal(f"rank {rank}", number, attempt.trial.log(rank), kernel_killed)
    if status is not None and status < 0:
        return _by_signal("the worker", -status, log, kernel_killed)
    if status is None or failures or "Received " in launcher_output:
        return _by_signal("the worker", signal.SIGKILL, log, kernel_killed)
    where = log if log.exists() else worker.launcher_log
    return Crash("error", f"the ranks exited without a result:\n{tail(where, 5)}", where)


def _failures(attempt: AttemptFolder) -> list[Failure]:
    """Returns the ranks' own accounts, with the likeliest cause first."""
    failures = [failure for path in attempt.failures() if (failure := messages.read(path, Failure))]
    # The peers of a rank that dies fail too, a moment later, over the lost connection.
    return sorted(failures, key=lambda failure: (failure.kind == "error", failure.time))


def _by_a_ranks_account(attempt: AttemptFolder, failures: list[Failure]) -> Crash | None:
    """Returns the first failure that is more than a lost connection to another rank."""
    for failure in failures:
        if failure.kind in ("scorer_failed", "scorer_changed"):
            return Crash(failure.kind, failure.message, attempt.trial.log())
        if failure.kind != "error" or not _LOST_PEER.search(failure.message):
            return Crash(failure.kind, f"rank {failure.rank}: {failure.message}", attempt.trial.log(failure.rank))
    return None


def _first_signalled(summary: str, *, any_failed: bool) -> tuple[int, int] | None:
    """Returns the rank whose death by a signal is the likeliest cause, with the signal's number."""
    signalled = [(rank, -code) for rank, code in _exit_codes(summary).items() if code < 0]
    # torchrun ends the other ranks, if need be with SIGKILL. It lists the first to fail last, as the root cause.
    if any_failed:
        signalled = [(rank, number) for rank, number in signalled if number != signal.SIGTERM]
    return min(reversed(signalled), key=lambda death: _BY_TORCHRUN.get(death[1], 0), default=None)


def of_script(attempt: AttemptFolder, worker: AttemptFolder, kernel_killed: bool) -> Crash:
    """Returns why a user's script died, by its exit status and the end of its log."""
    log = attempt.trial.log()
    status = exit_status(worker)
    kernel_killed |= _tells_of_an_oom_kill(log)
    if status is None:
        return Crash("killed", "the launcher was killed", log)
    if status < 0:
        return _by_signal("the script", -status, log, kernel_killed)
    if status - 128 in _FROM_OUTSIDE:  # as a shell reports a signal
        return _by_signal("the script", status - 128, log, kernel_killed)
    if "No space left on device" in tail(log, 3):
        return Crash("disk", "no space is left", log)
    output = _ScriptOutput(log)
    if death := output.death_by_signal():
        who, number = death
        return _by_signal(who, number, log, kernel_killed)
    last = output.last_error() or tail(log, 1)
    message = f"the script exited with code {status}: {last}".removesuffix(": ")
    return Crash("memory" if _OUT_OF_MEMORY.search(last) else "error", message, log)


class _ScriptOutput:
    """What the latest attempt of a script printed as it died."""

    def __init__(self, log: Path) -> None:
        self.text = _END_OF_ATTEMPT.split(tail(log, 400))[-1]
        # A script's own torchrun ends with a summary that hides the rank's error above it.
        raised: list[str] = _EXCEPTION.findall(self.text)
        self.exceptions = [line for line in raised if not _LAUNCHERS_OWN.search(line)]
        self.root_causes = [line for line in self.exceptions if not _LOST_PEER.search(line)]
        self.exit_codes = _exit_codes(self.text)
        self.failed_ranks = [rank for rank, code in self.exit_codes.items() if code > 0]

    def death_by_signal(self) -> tuple[str, int] | None:
        """Returns who died of which signal, if that is what began it."""
        if self.root_causes:
            return None
        # torchrun ends the other ranks with SIGTERM, unless they fail first over the lost connection.
        signalled = [(f"rank {rank}", -code) for rank, code in self.exit_codes.items() if code < 0]
        if signalled and (self.exceptions or not self.failed_ranks):
            return min(signalled, key=lambda death: death[1] == signal.SIGTERM)
        named = _SIGNAL_NAMED.search(self.text)
        if named is None:
            return None
        if named[3]:
            return "the script", signal.Signals[named[3]]
        return "the script", int(named[1] or named[2])

    def last_error(self) -> str | None:
        if self.root_causes:
            return self.root_causes[-1]
        if self.exceptions:
            return self.exceptions[-1]
        if self.failed_ranks:
            rank = self.failed_ranks[-1]
            return f"rank {rank} exited with code {self.exit_codes[rank]}"
        return None


def _tells_of_an_oom_kill(log: Path) -> bool:
    return bool(launchers.OOM_KILL.search(tail(log, 9)))


def _exit_codes(summary: str) -> dict[int, int]:
    """Returns each rank's exit code, from what torchrun prints when one has failed."""
    return {int(rank): int(code) for rank, code in re.findall(r"rank\s*: (\d+) .*\n\s*exitcode\s*: (-?\d+)", summary)}


def _by_signal(who: str, number: int, log: Path, kernel_killed: bool) -> Crash:
    if number == signal.SIGKILL and kernel_killed:
        return Crash("memory", f"the kernel killed {who} for using too much memory", log)
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return Crash("killed" if number in _FROM_OUTSIDE else "error", f"{who} died of {name}", log)
