"""Devices to running process groups: on this host, or on the nodes of the cluster's job that we are in.

A launcher is a module like `local`, with a `NAME`, `is_active`, `find_slots` and a `Worker`.
"""

from typing import Any

from sweeper.launchers import local, slurm
from sweeper.launchers.slurm import OOM_KILL
from sweeper.launchers.slurm.jobs import has_ended, has_queue, jobs_of, this_job

__all__ = ["OOM_KILL", "active", "has_ended", "has_queue", "jobs_of", "this_job"]
LAUNCHERS = (slurm, local)


def active() -> Any:
    return next(launcher for launcher in LAUNCHERS if launcher.is_active())
