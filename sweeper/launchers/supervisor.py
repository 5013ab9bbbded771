"""Runs one command and outlives everything that it starts: `supervisor STATUS_FILE GRACE_SECONDS COMMAND...`.

Its standard input is a pipe from the driver. When that closes, because the driver says so or has died, the supervisor
ends the whole process tree. It holds the devices' locks, so they are free only once the tree is gone.

A cluster warns of pre-emption with SIGTERM to every process. If $SWEEPER_NOTICE names a file, the supervisor creates
it, for the driver to see, and the command is left time to checkpoint.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

NOTICE_VARIABLE = "SWEEPER_NOTICE"
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _end_descendants(grace: float) -> None:
    deadline = time.monotonic() + grace
    asked: set[int] = set()
    while _has_children():
        import psutil  # most trials leave nothing behind, and need not wait for this import

        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if time.monotonic() >= deadline:
                    process.kill()
                elif process.pid not in asked:
                    asked.add(process.pid)
                    process.terminate()
        time.sleep(0.02)


def supervise(status_file: Path, grace: float, command: list[str]) -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)  # orphans become our children, even those in sessions of their own
    wake, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    told: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: told.append(number))
    for number in (signal.SIGCHLD, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    notice = os.environ.pop(NOTICE_VARIABLE, None)

    def in_child() -> None:
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if notice and not grace:  # only the built-in trainer can use the time
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=in_child)
    except OSError as error:
        print(f"Cannot start {command[0]}: {error.strerror}", flush=True)
        status_file.write_text("127")
        return
    try:
        while child.poll() is None and (not told or (notice and set(told) == {signal.SIGTERM})):
            if told and notice:
                Path(notice).touch()
            if wake not in select.select([sys.stdin, wake], [], [])[0]:
                break
            os.read(wake, 4096)
        if notice and signal.SIGTERM in told:
            Path(notice).touch()
        # Only an exit of its own counts: a script that catches SIGTERM and exits 0 has not finished.
        if child.poll() is not None and not told:
            status_file.write_text(str(child.returncode))
    finally:
        _end_descendants(grace)


if __name__ == "__main__":
    supervise(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
