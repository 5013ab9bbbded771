"""Which drivers are alive. A running trial belongs to its driver for as long as that driver renews its lease."""

import functools
import os
import socket
import uuid
from pathlib import Path

import psutil

from sweeper.store.records import DriverRecord


def lease_seconds() -> float:
    return float(os.environ.get("SWEEPER_LEASE_SECONDS", "120"))


@functools.cache
def _machine() -> str:
    """Returns a name for this boot and this pid namespace, within which a process id means something."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return f"{socket.gethostname()}/{psutil.boot_time():.0f}"


def _born(process: psutil.Process) -> float:
    """Returns the seconds from boot to the process's start."""
    return process.create_time() - psutil.boot_time()


def this_host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def this_driver(job: str | None) -> DriverRecord:
    return DriverRecord(
        id=uuid.uuid4().hex,
        host=this_host(),
        machine=_machine(),
        pid=os.getpid(),
        born=_born(psutil.Process()),
        job=job,
    )


def is_provably_dead(driver: DriverRecord) -> bool:
    """Tells whether the driver ran on this machine, and its process has ended or its id has gone to another."""
    if driver.machine != _machine():
        return False
    try:
        process = psutil.Process(driver.pid)
        return process.status() == psutil.STATUS_ZOMBIE or abs(_born(process) - driver.born) > 2
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def living(drivers: list[DriverRecord], now: float) -> list[DriverRecord]:
    return [driver for driver in drivers if driver.expires > now and not is_provably_dead(driver)]
