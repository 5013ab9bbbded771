"""Slots across the nodes of a Slurm allocation, and workers as `srun` steps on them."""

import dataclasses
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence

from sweeper.errors import InputError, RunError, redact
from sweeper.launchers import local
from sweeper.launchers.devices import Gpu, Node, Slot, idle_warnings
from sweeper.launchers.local import Job
from sweeper.spec.settings import Spec

_ON_NODE = (sys.executable, "-P", "-m", "sweeper.launchers.node")
# What an enclosing step set would be taken for a request by our own srun.
_OF_A_STEP = re.compile(r"SLURM_(CPU_BIND.*|STEP.*|PROCID|LOCALID|NTASKS.*|NPROCS|GPUS_PER_TASK|TRES_PER_TASK)")


def in_allocation() -> bool:
    return "SLURM_JOB_ID" in os.environ and shutil.which("srun") is not None


def command(*arguments: str, variables: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120, env=variables, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"Cannot run {arguments[0]}: {getattr(error, 'strerror', 'it does not answer')}.") from None
    if done.returncode:
        raise RunError(redact(f"{arguments[0]} failed: {done.stderr.strip()}"))
    return done.stdout


def _srun(names: Sequence[str]) -> list[str]:
    # Each step sees all that the job has on its nodes, and the driver alone decides which GPUs a trial takes.
    where = [f"--nodelist={','.join(names)}", f"--nodes={len(names)}", f"--ntasks={len(names)}", "--ntasks-per-node=1"]
    return ["srun", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", *where]


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _OF_A_STEP.fullmatch(name)}


def _nodes() -> list[Node]:
    names = command("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    shown = command("scontrol", "--oneliner", "show", "node", ",".join(names))
    addresses = dict(re.findall(r"^NodeName=(\S+) .*\bNodeAddr=(\S+)", shown, re.MULTILINE))
    lines = command(*_srun(names), *_ON_NODE, variables=_variables()).splitlines()
    found = {facts["name"]: facts for facts in (json.loads(line) for line in lines if line.startswith("{"))}
    return [
        Node(
            **found[name]
            | {"address": addresses.get(name, name), "gpus": tuple(Gpu(**gpu) for gpu in found[name]["gpus"])}
        )
        for name in names
    ]


def find_slots(spec: Spec) -> tuple[list[Slot], list[str]]:
    nodes, wanted = _nodes(), spec.resources.devices
    pool: list[tuple[Node, Gpu | None]] = [(node, gpu) for node in nodes for gpu in node.gpus]
    if not pool and (wanted == "gpu" or isinstance(wanted, list)):
        raise InputError("This spec needs a GPU, and the allocation has none. Set resources.slurm.gpus_per_node.")
    if isinstance(wanted, list):
        if max(wanted) >= len(pool):
            raise InputError(f"resources.devices names GPU {max(wanted)}, but the allocation has {len(pool)}.")
        pool = [pool[index] for index in sorted(wanted)]
    elif not pool or wanted.startswith("cpu"):
        count = int(wanted.partition(":")[2] or len(nodes))
        pool = [(nodes[index * len(nodes) // count], None) for index in range(count)]
    size = len(pool) if spec.resources.devices_per_trial == "all" else spec.resources.devices_per_trial
    if size > len(pool):
        raise InputError(f"resources.devices_per_trial is {size}, but the allocation has {len(pool)} devices.")
    by_node = {node.name: [pair for pair in pool if pair[0] is node] for node in nodes}
    spans = size > max(map(len, by_node.values()))
    if spans and spec.command:
        raise InputError(
            "Your own script is started on one node, so resources.devices_per_trial cannot be more than that."
        )
    slots = []
    for group in [pool] if spans else by_node.values():
        for start in range(0, len(group) - size + 1, size):
            parts, labels = [], []
            for node, pairs in itertools.groupby(group[start : start + size], key=lambda pair: pair[0]):
                own = [gpu for _, gpu in pairs]
                gpus = tuple(filter(None, own))
                parts.append(dataclasses.replace(node, gpus=gpus, ranks=len(own)))
                labels.append(f"{node.name} " + (f"gpu:{','.join(gpu.id for gpu in gpus)}" if gpus else f"cpu:{start}"))
            threads = max(1, min(8, *(part.cores // len(by_node[part.name]) for part in parts)))
            slots.append(Slot(" + ".join(labels), size, sum((part.gpus for part in parts), ()), threads, tuple(parts)))
    return slots, idle_warnings(slots, len(pool))


class Step(local.Worker):
    """srun passes the end of its standard input on to each node's keeper, and ends the step if it is killed itself."""

    def prepare(self, job: Job, slot: Slot) -> tuple[list[str], dict[str, str]]:
        self.nodes = len(slot.nodes)
        orders = {"command": job.command, "variables": dict(job.variables), "slot": dataclasses.asdict(slot)}
        job.folder.orders.write_text(json.dumps(orders), encoding="utf-8")
        # Once one node's part has ended, the others would wait for it in a collective.
        step = [*_srun([node.name for node in slot.nodes]), "--wait=5", "--input=all", "--job-name=sweeper-worker"]
        return [*step, *_ON_NODE, str(job.folder.path)], _variables()

    def arrived(self) -> bool:
        return all(self.folder.arrival(rank).exists() for rank in range(self.nodes))

    def is_gone(self) -> bool:
        """A next step waits on each node for the GPUs' locks, so it cannot meet what is left of this one."""
        if self.process.poll() is None:
            return False
        self.stop()
        return True
