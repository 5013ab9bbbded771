"""Stands in the process tree for a fork of a warm server. See `tests/support/warm/__init__.py`."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import sys
from pathlib import Path

FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
SET_PARENT_DEATH_SIGNAL = 1  # an option of Linux's prctl
LIMITS = [resource.RLIMIT_AS, resource.RLIMIT_CORE, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE]


def stand_in(command):
    """Has a fork run the command, and ends as the fork ends. It never returns."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)  # until there is a fork to pass them to
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    address = find_server(command)
    request = command | describe_process() | {"blocked": list(blocked)}
    lifeline, _held_until_death = os.pipe()
    try:
        with socket.socket(socket.AF_UNIX) as server, server.makefile() as answers:
            server.connect(address)
            socket.send_fds(server, [b"."], [0, 1, 2, lifeline])
            server.sendall(json.dumps(request).encode() + b"\n")
            forward_signals(int(answers.readline()))
            code = int(answers.readline())
    except (OSError, ValueError):
        print(f"The warm server has ended. Try COLD_STARTS=1.\n{Path(f'{address}.log').read_text()}", file=sys.stderr)
        code = 1
    end_with(code)


def die_with_parent():
    """A warm torchrun's ranks are not under their supervisor, which would have ended them together with torchrun."""
    import ctypes

    ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


def find_server(command):
    read_at_import = re.compile(command["libraries"]["reads"])
    variables = {name: value for name, value in os.environ.items() if read_at_import.fullmatch(name)}
    variables["WARM_SERVER"] = "1"
    if "-u" in command["flags"]:
        variables["PYTHONUNBUFFERED"] = "1"
    # Forks of one server order their sets alike. Real ranks do not, and must not count on it.
    is_first_rank = os.environ.get("RANK", "0") == "0"
    recipe = command["libraries"] | {"variables": variables, "is_first_rank": is_first_rank}
    with socket.socket(socket.AF_UNIX) as servers:
        servers.connect(os.environ["WARM_SERVERS"])
        servers.sendall(json.dumps(recipe, sort_keys=True).encode() + b"\n")
        return servers.recv(4096).decode()


def describe_process():
    return {
        "pid": os.getpid(),
        "variables": dict(os.environ),
        "folder": str(Path.cwd()),
        "umask": os.umask(0),
        "cores": list(os.sched_getaffinity(0)),
        "limits": [(limit, resource.getrlimit(limit)) for limit in LIMITS],
        "ignored": [number for number in FORWARDED if signal.getsignal(number) == signal.SIG_IGN],
    }


def forward_signals(fork):
    def forward(number, _frame):
        with contextlib.suppress(ProcessLookupError):
            os.kill(fork, number)

    for number in FORWARDED:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)


def end_with(code):
    """A negative code is the signal that ended the fork."""
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)
