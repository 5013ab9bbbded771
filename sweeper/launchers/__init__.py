"""Devices to running process groups: on this host, or on the nodes of the Slurm allocation that we are in."""

from sweeper.launchers import devices, local, slurm
from sweeper.launchers.devices import Slot
from sweeper.spec.settings import Spec


def find_slots(spec: Spec) -> tuple[list[Slot], list[str]]:
    """The slots, and warnings about devices that would sit idle."""
    return slurm.find_slots(spec) if slurm.in_allocation() else devices.find_slots(spec.resources)


def start(job: local.Job, slot: Slot, locks: list[int]) -> local.Worker:
    return (slurm.Step if slot.nodes else local.Worker)(job, slot, locks)
