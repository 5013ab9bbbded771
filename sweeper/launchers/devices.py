"""Finds the devices and groups them into slots, one for each trial that runs at a time. Never touches CUDA."""

import fcntl
import os
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from sweeper.errors import QUICKSTART_HINT, InputError
from sweeper.spec.settings import Resources


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES names it
    uuid: str
    name: str = "GPU"
    memory_bytes: int = 0
    capability: float = 8.0


@dataclass(frozen=True)
class Node:
    """A node of a Slurm allocation, or the part of it that a slot has."""

    name: str
    address: str
    gpus: tuple[Gpu, ...]
    ranks: int
    cores: int
    bf16: bool


@dataclass(frozen=True)
class Slot:
    label: str
    size: int
    gpus: tuple[Gpu, ...] = ()
    threads: int = 1  # for each rank
    nodes: tuple[Node, ...] = ()  # none on this host

    def alone(self) -> "Slot":
        """One rank, with the GPUs of the first node."""
        nodes = tuple(replace(node, ranks=1) for node in self.nodes[:1])
        return replace(self, size=1, gpus=nodes[0].gpus if nodes else self.gpus, nodes=nodes)


def visible_gpus() -> list[Gpu]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    present = [_parse(line) for line in lines if line.count(",") == 4]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return present
    visible = []
    for entry in (part.strip() for part in listed.split(",")):
        known = [gpu for gpu in present if entry == gpu.id or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))]
        if known:
            visible.append(Gpu(entry, known[0].uuid, known[0].name, known[0].memory_bytes, known[0].capability))
        elif entry.startswith("MIG-"):
            visible.append(Gpu(entry, entry))
        else:  # CUDA, too, stops at the first entry that names nothing
            break
    return visible


def _parse(line: str) -> Gpu:
    index, uuid, name, memory, capability = (part.strip() for part in line.split(","))
    return Gpu(
        index, uuid, name, int(memory) * 2**20 if memory.isdigit() else 0, float(re.sub(r"[^\d.]", "", capability) or 8)
    )


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def find_slots(resources: Resources, described: list[Gpu] | None = None) -> tuple[list[Slot], list[str]]:
    """The slots, and warnings about devices that would sit idle."""
    wanted = resources.devices
    gpus = [] if str(wanted).startswith("cpu") else described or visible_gpus()
    if not gpus and (wanted == "gpu" or isinstance(wanted, list)):
        raise InputError(f"This spec needs a GPU, and no NVIDIA GPU is visible here.\n  {QUICKSTART_HINT}")
    if isinstance(wanted, list):
        if max(wanted) >= len(gpus):
            raise InputError(f"resources.devices names GPU {max(wanted)}, but only 0 to {len(gpus) - 1} are visible.")
        gpus = [gpus[index] for index in wanted]
    count = len(gpus) or int(str(wanted).partition(":")[2] or 1)
    size = count if resources.devices_per_trial == "all" else resources.devices_per_trial
    if size > count:
        hint = "Lower it, or write all." if gpus else f"For {size} CPU ranks, set resources.devices: cpu:{size}."
        raise InputError(f"resources.devices_per_trial is {size}, but {len(gpus)} GPUs are visible. {hint}")
    used = count - count % size
    threads = max(1, cores() // used)
    slots = []
    for start in range(0, used, size):
        own = tuple(gpus[start : start + size])
        names = [gpu.id for gpu in own] or [str(index) for index in range(start, start + size)]
        slots.append(
            Slot(f"{'gpu' if own else 'cpu'}:{','.join(names)}", size, own, min(threads, 8) if own else threads)
        )
    return slots, idle_warnings(slots, count)


def idle_warnings(slots: list[Slot], count: int) -> list[str]:
    idle = count - sum(slot.size for slot in slots)
    return [f"{idle} of {count} devices will sit idle, since each trial takes {slots[0].size}."] if idle else []


def has_bf16(slots: list[Slot]) -> bool:
    if gpus := [gpu for slot in slots for gpu in slot.gpus]:
        return all(gpu.capability >= 8 for gpu in gpus)
    if nodes := [node for slot in slots for node in slot.nodes]:
        return all(node.bf16 for node in nodes)
    info = Path("/proc/cpuinfo")
    return info.exists() and re.search(r"\b(avx512_bf16|amx_bf16)\b", info.read_text()) is not None


def lock(slot: Slot) -> list[int] | None:
    """Claims the slot's GPUs against every other driver on this host, until the returned descriptors are closed."""
    held: list[int] = []
    # Not the temporary folder of the moment: drivers with different TMPDIRs must meet.
    folder = Path(os.environ.get("SWEEPER_LOCK_DIR") or "/tmp")
    for gpu in () if slot.nodes else slot.gpus:  # a Slurm step locks them on its own nodes
        path = folder / f"sweeper-{gpu.uuid.replace('/', '-')}.lock"
        # Another user's file in /tmp may be opened, but not with O_CREAT.
        held.append(os.open(path, os.O_RDONLY | (0 if path.exists() else os.O_CREAT), 0o644))
        try:
            fcntl.flock(held[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            unlock(held)
            return None
    return held


def unlock(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
