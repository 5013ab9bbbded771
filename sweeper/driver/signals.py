"""Handles the signals that ask a command to end."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from sweeper.errors import Interrupted


@contextlib.contextmanager
def caught() -> Iterator[list[int]]:
    """Yields a list to which the number of each signal that asks for a pause is appended."""
    received: list[int] = []
    with _handled([signal.SIGINT, *_ending_signals()], received.append):
        yield received


def raised() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a signal that would end the process raises, as Ctrl-C does, so that it clears up."""

    def interrupt(number: int) -> None:
        raise Interrupted(f"Stopped by {signal.Signals(number).name}.", number)

    return _handled(_ending_signals(), interrupt)


def _ending_signals() -> list[signal.Signals]:
    numbers = [signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, a closed terminal means nothing
        numbers.append(signal.SIGHUP)
    return numbers


@contextlib.contextmanager
def _handled(numbers: list[signal.Signals], handle: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
