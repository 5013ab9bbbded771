"""The launcher for a Slurm allocation: slots across its nodes, and workers as `srun` steps on them."""

import dataclasses
import json
import os
import re
import shutil

from sweeper.errors import InputError
from sweeper.launchers import local, placement
from sweeper.launchers.devices import Slot
from sweeper.launchers.local import Job
from sweeper.launchers.slurm.allocation import ON_NODE, current, require_version, srun, step_variables, survey
from sweeper.spec.settings import Resources

NAME = "Slurm"
OOM_KILL = re.compile(r"Detected \d+ oom.kill event")  # srun's line for a step that its cgroup killed


def is_active() -> bool:
    return "SLURM_JOB_ID" in os.environ and shutil.which("srun") is not None


def find_slots(resources: Resources, may_span: bool) -> tuple[list[Slot], list[str]]:
    require_version("srun")
    held = current()
    nodes = survey(held)
    warnings = [
        f"The job holds {held.gpus[node.name]} GPUs on {node.name}, but a step there sees {len(node.gpus)}. "
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES under srun, or ask for them with --gres=gpu:N."
        for node in nodes
        if len(node.gpus) < held.gpus[node.name] and not resources.wants_cpu
    ]
    pool = placement.choose(nodes, resources, "the allocation has none. Set resources.slurm.gpus_per_node.")
    size, count = placement.trial_size(pool, resources), len(pool)
    if placement.spans_nodes(pool, size) and not may_span:
        raise InputError(
            "Your own script, like strategy: layers, is started on one node, so resources.devices_per_trial cannot be "
            "more than that."
        )
    if placement.spans_nodes(pool, size) and not held.is_even:
        pool = [each for each in pool if each.gpu is None or each.gpu in each.node.gpus[: held.shared]]
        size = len(pool) if resources.devices_per_trial == "all" else size
        uneven = (
            f"The job's nodes differ in their GPUs, so a trial that spans them can use only {held.shared} on "
            f"each, {len(pool)} in all. Ask for the same number on each node, with --gres=gpu:N."
        )
        if not 0 < size <= len(pool):
            raise InputError(f"resources.devices_per_trial is {resources.devices_per_trial}. {uneven}")
        warnings += [uneven] if len(pool) < count else []
    slots, idle = placement.into_slots(pool, size)
    return slots, warnings + idle


class Worker(local.Worker):
    """srun passes the end of its input on to each node's supervisor, and ends the step if it is killed itself."""

    def prepare(self, job: Job, slot: Slot) -> tuple[list[str], dict[str, str]]:
        self.nodes = len(slot.nodes)
        orders = {"command": job.command, "variables": dict(job.variables), "slot": dataclasses.asdict(slot)}
        job.folder.orders.write_text(json.dumps(orders), encoding="utf-8")
        # Once one node's part has ended, the others would wait for it in a collective.
        step = [*srun([node.name for node in slot.nodes]), "--wait=5", "--input=all", "--job-name=sweeper-worker"]
        return [*step, *ON_NODE, str(job.folder.path)], step_variables()

    def arrived(self) -> bool:
        return all(self.folder.arrival(rank).exists() for rank in range(self.nodes))

    def is_gone(self) -> bool:
        """A next step waits on each node for the GPUs' locks, so it cannot meet what is left of this one."""
        if self.process.poll() is None:
            return False
        self.stop()
        return True
