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

# Options of Linux's prctl.
_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _has_children() -> bool:
    """Reaps the children that have ended, and returns whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _end_descendants(grace: float) -> None:
    """Sends each descendant SIGTERM once, and SIGKILL after `grace` seconds, until none is left."""
    deadline = time.monotonic() + grace
    terminated: set[int] = set()
    while _has_children():
        import psutil  # most trials leave nothing behind, and need not wait for this import

        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if time.monotonic() >= deadline:
                    process.kill()
                elif process.pid not in terminated:
                    terminated.add(process.pid)
                    process.terminate()
        time.sleep(0.02)


def _catch_signals() -> tuple[int, list[int]]:
    """Returns a descriptor that any signal makes readable, and a list that gathers the signals that say to stop."""
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer)
    stop_signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: stop_signals.append(number))
    for number in (signal.SIGCHLD, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    return wakeup_reader, stop_signals


def _wait(child: subprocess.Popen[bytes], wakeup: int, stop_signals: list[int], notice: str | None) -> None:
    """Waits until the child ends, the driver's pipe closes, or a signal says to stop.

    With a `notice` file, SIGTERM is only a warning: it creates that file, and the wait goes on.
    """
    while child.poll() is None:
        if stop_signals:
            if not notice or set(stop_signals) != {signal.SIGTERM}:
                break
            Path(notice).touch()
        readable, _, _ = select.select([sys.stdin, wakeup], [], [])
        if wakeup not in readable:
            break
        os.read(wakeup, 4096)
    if notice and signal.SIGTERM in stop_signals:
        Path(notice).touch()


def supervise(status_file: Path, grace: float, command: list[str]) -> None:
    """Runs the command, writes its exit status if it ended by itself, and then ends all that it started."""
    _prctl(_SET_CHILD_SUBREAPER, 1)  # orphans become our children, even those in sessions of their own
    wakeup, stop_signals = _catch_signals()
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
        _wait(child, wakeup, stop_signals, notice)
        # Only an exit of its own counts: a script that catches SIGTERM and exits 0 has not finished.
        if child.poll() is not None and not stop_signals:
            status_file.write_text(str(child.returncode))
    finally:
        _end_descendants(grace)


if __name__ == "__main__":
    supervise(status_file=Path(sys.argv[1]), grace=float(sys.argv[2]), command=sys.argv[3:])
