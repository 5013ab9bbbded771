"""Finds and locks the devices. A slot is those of one trial. Never touches CUDA."""

import fcntl
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from sweeper.errors import InputError

_NO_DEVICES = 6  # nvidia-smi's exit code


class GpusUnknown(InputError):
    pass


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES names it
    uuid: str
    name: str = "GPU"
    memory_bytes: int = 0
    capability: float = 8.0


@dataclass(frozen=True)
class Node:
    """A host, or the part of it that a slot has."""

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

    @property
    def device_count(self) -> int:
        """Its GPUs, or on the CPU its ranks."""
        return len(self.gpus) or self.size

    def alone(self) -> "Slot":
        """One rank, with the GPUs of the first node."""
        nodes = tuple(replace(node, ranks=1) for node in self.nodes[:1])
        return replace(self, size=1, gpus=nodes[0].gpus if nodes else self.gpus, nodes=nodes)


def visible_gpus() -> list[Gpu]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed in ("", "-1") or not (shutil.which(query[0]) or Path("/dev/nvidia0").exists()):
        return []
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        done = subprocess.CompletedProcess(query, 1, str(error), "")
    if done.returncode not in (0, _NO_DEVICES):  # to go on would mean a night of training on the CPU
        said = (done.stdout + done.stderr).strip().partition("\n")[0]
        raise GpusUnknown(
            f"nvidia-smi failed, so the GPUs are unknown: {said}\n"
            "  Mend the driver, or to train without GPUs, set resources.devices: cpu."
        )
    present = [_parse(line) for line in done.stdout.splitlines() if line.count(",") == 4]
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
    for gpu in () if slot.nodes else slot.gpus:  # a cluster's worker locks them on its own nodes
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
