"""Turns devices into running process groups: on this host, or on the nodes of the cluster's job that we are in.

A launcher is a module like `local`, which has what `Launcher` lists, and a place in `LAUNCHERS`.
"""

from typing import Protocol

from sweeper.launchers import local, slurm
from sweeper.launchers.devices import Slot
from sweeper.launchers.slurm import OOM_KILL
from sweeper.launchers.slurm.jobs import has_ended, has_queue, jobs_of, this_job
from sweeper.spec.settings import Resources

__all__ = ["OOM_KILL", "active", "has_ended", "has_queue", "jobs_of", "this_job"]


class Launcher(Protocol):
    NAME: str  # as the subject of a sentence

    @property
    def Worker(self) -> type[local.Worker]:
        """The class that starts a job on a slot."""

    def is_active(self) -> bool:
        """Returns whether this process runs where the launcher is in charge."""

    def find_slots(self, resources: Resources, may_span: bool) -> tuple[list[Slot], list[str]]:
        """Returns the slots and any warnings. `may_span` says whether one trial can run on several nodes."""


LAUNCHERS: tuple[Launcher, ...] = (slurm, local)  # `local` is always active, and so comes last


def active() -> Launcher:
    """Returns the first launcher that is in charge here."""
    return next(launcher for launcher in LAUNCHERS if launcher.is_active())
