"""The launcher for a Slurm allocation: slots across its nodes, and workers as `srun` steps on them."""

import dataclasses
import json
import os
import re
import shutil

from sweeper.errors import InputError
from sweeper.launchers import local, placement
from sweeper.launchers.devices import Node, Slot
from sweeper.launchers.local import Job
from sweeper.launchers.placement import Device
from sweeper.launchers.slurm import allocation
from sweeper.launchers.slurm.allocation import Allocation
from sweeper.spec.settings import Resources

NAME = "Slurm"
OOM_KILL = re.compile(r"Detected \d+ oom.kill event")  # srun's line for a step that its cgroup killed


def is_active() -> bool:
    return "SLURM_JOB_ID" in os.environ and shutil.which("srun") is not None


def find_slots(resources: Resources, may_span: bool) -> tuple[list[Slot], list[str]]:
    """Returns the allocation's slots, and any warnings."""
    allocation.require_version("srun")
    held = allocation.current()
    nodes = allocation.survey(held)
    warnings = []
    if not resources.wants_cpu:
        warnings += _unseen_gpu_warnings(nodes, held)
    pool = placement.choose(nodes, resources, why_no_gpu="the allocation has none. Set resources.slurm.gpus_per_node.")
    size = placement.trial_size(pool, resources)
    if placement.spans_nodes(pool, size):
        if not may_span:
            raise InputError(
                "Your own script, like strategy: layers, is started on one node, so resources.devices_per_trial "
                "cannot be more than that."
            )
        if not held.is_even:
            pool, unused_warnings = _evened_out(pool, held, resources)
            warnings += unused_warnings
    slots, slot_warnings = placement.into_slots(pool, resources, in_cluster=True)
    return slots, warnings + slot_warnings


def _unseen_gpu_warnings(nodes: list[Node], held: Allocation) -> list[str]:
    return [
        f"The job holds {held.gpus[node.name]} GPUs on {node.name}, but a step there sees {len(node.gpus)}. "
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES under srun, or ask for them with --gres=gpu:N."
        for node in nodes
        if len(node.gpus) < held.gpus[node.name]
    ]


def _evened_out(pool: list[Device], held: Allocation, resources: Resources) -> tuple[list[Device], list[str]]:
    """Returns the devices that a step over several unequal nodes can have, and a warning if any are left out."""
    usable = [device for device in pool if device.gpu is None or device.gpu in device.node.gpus[: held.gpus_per_node]]
    explanation = (
        f"The job's nodes differ in their GPUs, so a trial that spans them can use only {held.gpus_per_node} on "
        f"each, {len(usable)} in all. Ask for the same number on each node, with --gres=gpu:N."
    )
    size = resources.devices_per_trial
    if not usable or (size != "all" and size > len(usable)):
        raise InputError(f"resources.devices_per_trial is {size}. {explanation}")
    if len(usable) < len(pool):
        return usable, [explanation]
    return usable, []


class Worker(local.Worker):
    """A job step. srun passes the end of its input on to each node's supervisor, and ends the step if it is killed."""

    def prepare(self, job: Job, slot: Slot) -> tuple[list[str], dict[str, str]]:
        """Writes the orders that `node.py` reads on each node, and returns srun's command and its environment."""
        self.node_count = len(slot.nodes)
        orders = {"command": job.command, "variables": dict(job.variables), "slot": dataclasses.asdict(slot)}
        job.folder.orders.write_text(json.dumps(orders), encoding="utf-8")
        srun = allocation.srun([node.name for node in slot.nodes])
        # Without --wait, once one node's part has ended, the others would wait for it in a collective.
        options = ["--wait=5", "--input=all", "--job-name=sweeper-worker"]
        return [*srun, *options, *allocation.ON_NODE, str(job.folder.path)], allocation.step_variables()

    def arrived(self) -> bool:
        return all(self.folder.arrival(node_rank).exists() for node_rank in range(self.node_count))

    def is_gone(self) -> bool:
        """Returns whether srun has ended.

        That is enough: a next step waits on each node for the GPUs' locks, so it cannot meet what is left of this one.
        """
        if self.process.poll() is None:
            return False
        self.stop()
        return True
