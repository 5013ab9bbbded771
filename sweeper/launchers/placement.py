"""Picks the devices that `resources` asks for among some nodes', and groups them into slots."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sweeper.errors import InputError
from sweeper.launchers.devices import Gpu, Node, Slot
from sweeper.spec.settings import Resources

_MOST_THREADS = 8


class Device(NamedTuple):
    node: Node
    id: str
    gpu: Gpu | None = None  # else a rank on the CPU


def choose(nodes: Sequence[Node], resources: Resources, why_no_gpu: str) -> list[Device]:
    wanted, gpus = resources.devices, [Device(node, gpu.id, gpu) for node in nodes for gpu in node.gpus]
    if not gpus and (wanted == "gpu" or isinstance(wanted, list)):
        raise InputError(f"This spec needs a GPU, and {why_no_gpu}")
    if isinstance(wanted, list):
        if max(wanted) >= len(gpus):
            raise InputError(f"resources.devices names GPU {max(wanted)}, but only 0 to {len(gpus) - 1} are visible.")
        return sorted((gpus[index] for index in wanted), key=lambda device: nodes.index(device.node))
    if gpus and not resources.wants_cpu:
        return gpus
    count = int(wanted.partition(":")[2] or len(nodes))
    hosts = Counter(nodes[index * len(nodes) // count] for index in range(count))
    return [Device(node, str(index)) for node, ranks in hosts.items() for index in range(ranks)]


def trial_size(pool: Sequence[Device], resources: Resources) -> int:
    size = len(pool) if resources.devices_per_trial == "all" else resources.devices_per_trial
    if size > len(pool):
        gpus = sum(device.gpu is not None for device in pool)
        hint = "Lower it, or write all." if gpus else f"For {size} CPU ranks, set resources.devices: cpu:{size}."
        raise InputError(f"resources.devices_per_trial is {size}, but {gpus} GPUs are visible. {hint}")
    return size


def _by_node(pool: Sequence[Device]) -> dict[Node, list[Device]]:
    return {node: list(own) for node, own in itertools.groupby(pool, key=lambda device: device.node)}


def spans_nodes(pool: Sequence[Device], size: int) -> bool:
    return size > max(map(len, _by_node(pool).values()))


def into_slots(pool: list[Device], size: int) -> tuple[list[Slot], list[str]]:
    """The slots, and a warning about devices that would sit idle. A node without a name is this host."""
    runs = [pool] if spans_nodes(pool, size) else _by_node(pool).values()
    groups = [run[start : start + size] for run in runs for start in range(0, len(run) - size + 1, size)]
    busy, slots = Counter(device.node for group in groups for device in group), []
    for group in groups:
        gpus, parts, labels = tuple(device.gpu for device in group if device.gpu), [], []
        for node, own in _by_node(group).items():
            parts.append(replace(node, gpus=tuple(device.gpu for device in own if device.gpu), ranks=len(own)))
            labels.append(f"{node.name} {'gpu' if gpus else 'cpu'}:{','.join(device.id for device in own)}".strip())
        threads = max(1, min(device.node.cores // busy[device.node] for device in group))
        nodes = tuple(part for part in parts if part.name)
        slots.append(
            Slot(" + ".join(labels), size, gpus, min(threads, _MOST_THREADS) if gpus or nodes else threads, nodes)
        )
    idle = len(pool) - busy.total()
    return slots, [f"{idle} of {len(pool)} devices will sit idle, since each trial takes {size}."] * bool(idle)
