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
_MOST_SEATS = 8  # under `trials_per_device: auto`


class Device(NamedTuple):
    node: Node
    id: str
    gpu: Gpu | None = None  # None for a rank on the CPU


def choose(nodes: Sequence[Node], resources: Resources, why_no_gpu: str) -> list[Device]:
    """Returns the devices that `resources.devices` asks for, node by node. `why_no_gpu` ends an error's sentence."""
    wanted = resources.devices
    gpus: list[Device] = []
    for node in nodes:
        gpus.extend(Device(node, gpu.id, gpu) for gpu in node.gpus)
    needs_gpu = wanted == "gpu" or isinstance(wanted, list)
    if needs_gpu and not gpus:
        raise InputError(f"This spec needs a GPU, and {why_no_gpu}")
    if isinstance(wanted, list):
        return _numbered_gpus(nodes, gpus, wanted)
    if gpus and not resources.wants_cpu:
        return gpus
    _, _, ranks = wanted.partition(":")
    return _cpu_ranks(nodes, count=int(ranks or len(nodes)))


def _numbered_gpus(nodes: Sequence[Node], gpus: list[Device], numbers: list[int]) -> list[Device]:
    if max(numbers) >= len(gpus):
        raise InputError(f"resources.devices names GPU {max(numbers)}, but only 0 to {len(gpus) - 1} are visible.")
    chosen = [gpus[number] for number in numbers]
    return sorted(chosen, key=lambda device: nodes.index(device.node))


def _cpu_ranks(nodes: Sequence[Node], count: int) -> list[Device]:
    """Spreads so many ranks evenly over the nodes."""
    ranks_by_node = Counter(nodes[rank * len(nodes) // count] for rank in range(count))
    devices: list[Device] = []
    for node, ranks in ranks_by_node.items():
        devices.extend(Device(node, str(rank)) for rank in range(ranks))
    return devices


def trial_size(pool: Sequence[Device], resources: Resources) -> int:
    """Returns how many of the devices one trial takes."""
    size = resources.devices_per_trial
    if size == "all":
        return len(pool)
    if size > len(pool):
        gpus = len(_gpus_of(pool))
        hint = "Lower it, or write all." if gpus else f"For {size} CPU ranks, set resources.devices: cpu:{size}."
        raise InputError(f"resources.devices_per_trial is {size}, but {gpus} GPUs are visible. {hint}")
    return size


def spans_nodes(pool: Sequence[Device], size: int) -> bool:
    """Returns whether a trial of this size needs more devices than any one node has."""
    return size > max(len(devices) for devices in _by_node(pool).values())


def into_slots(pool: list[Device], resources: Resources, in_cluster: bool) -> tuple[list[Slot], list[str]]:
    """Returns a slot for each trial's devices, and warnings about what `resources` asks for in vain."""
    size = trial_size(pool, resources)
    groups = _groups(pool, size)
    ranks_by_node = Counter(device.node for device in itertools.chain.from_iterable(groups))
    slots = [_slot(group, ranks_by_node, in_cluster) for group in groups]
    warnings = []
    if idle := len(pool) - ranks_by_node.total():
        warnings.append(f"{idle} of {len(pool)} devices will sit idle, since each trial takes {size}.")
    if size == 1 and slots[0].gpus:
        slots = [replace(slot, seats=_seats(slot, resources)) for slot in slots]
    elif resources.trials_per_device not in ("auto", 1):
        warnings.append("resources.trials_per_device has no effect here: only trials of one GPU each can share it.")
    return slots, warnings


def _seats(slot: Slot, resources: Resources) -> int:
    if resources.trials_per_device != "auto":
        return resources.trials_per_device
    return min(slot.threads, _MOST_SEATS)  # A GPU has time to spare only where each trial keeps a core busy.


def _groups(pool: list[Device], size: int) -> list[list[Device]]:
    """Cuts the pool into whole groups. Each stays within one node, unless no node is large enough."""
    stretches = list(_by_node(pool).values())
    if spans_nodes(pool, size):
        stretches = [pool]
    groups = []
    for devices in stretches:
        for start in range(0, len(devices) - size + 1, size):
            groups.append(devices[start : start + size])
    return groups


def _slot(group: list[Device], ranks_by_node: Counter[Node], in_cluster: bool) -> Slot:
    """Makes a slot of a group. A node's cores are shared by its ranks in all slots, which `ranks_by_node` counts."""
    gpus = _gpus_of(group)
    kind = "gpu" if gpus else "cpu"
    labels = []
    nodes = []
    for node, devices in _by_node(group).items():
        label = f"{kind}:{','.join(device.id for device in devices)}"
        if in_cluster:
            label = f"{node.name} {label}"
            nodes.append(replace(node, gpus=_gpus_of(devices), ranks=len(devices)))
        labels.append(label)
    threads = max(1, min(device.node.cores // ranks_by_node[device.node] for device in group))
    if gpus or in_cluster:
        threads = min(threads, _MOST_THREADS)
    return Slot(label=" + ".join(labels), size=len(group), gpus=gpus, threads=threads, nodes=tuple(nodes))


def _gpus_of(devices: Sequence[Device]) -> tuple[Gpu, ...]:
    return tuple(device.gpu for device in devices if device.gpu)


def _by_node(pool: Sequence[Device]) -> dict[Node, list[Device]]:
    return {node: list(devices) for node, devices in itertools.groupby(pool, key=lambda device: device.node)}
