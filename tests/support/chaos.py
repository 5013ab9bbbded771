"""The faults of the chaos tests. CHAOS_FAULTS sets how many each of them makes."""

import contextlib
import os
import time

import psutil

from tests.support.commands import wait_for, workers

FAULTS = int(os.environ.get("CHAOS_FAULTS", "18"))


def victims(kind):
    found = []
    for process in workers():
        with contextlib.suppress(psutil.Error):
            if ("supervisor.py" in " ".join(process.cmdline())) == (kind == "launcher"):
                found.append(process)
    return found


def strike(rng, drivers, server):
    """Kills a driver, a launcher or a rank, or restarts PostgreSQL. Returns which, or None if it was not there."""
    kind = rng.choice(["driver", "launcher", "rank", "launcher", "rank"] + ["database"] * bool(server))
    if kind == "driver":
        rng.choice(drivers).kill()
    elif kind == "database":
        server.stop()
        time.sleep(rng.uniform(0, 1))
        server.start()
    elif found := victims(kind):
        victim = rng.choice(found)
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
            wait_for(lambda: victim not in workers())
    else:
        return None
    return kind
