"""Finds and locks the devices, without ever touching CUDA."""

import fcntl
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from sweeper.errors import InputError

_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits")
_NO_DEVICES = 6  # nvidia-smi's exit code


class GpusUnknown(InputError):
    """nvidia-smi failed, so there may or may not be GPUs."""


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
    """The devices of a trial. A slot of one GPU may have several seats, with a trial on each."""

    label: str
    size: int  # its number of ranks
    gpus: tuple[Gpu, ...] = ()
    threads: int = 1  # for each rank
    nodes: tuple[Node, ...] = ()  # empty unless it is in a cluster
    seats: int = 1  # the most trials that may share it
    seat: int | None = None  # the one that is meant, or None for the whole slot
    planned_trials: int = 1  # among so many, a trial plans for its part of the memory

    @property
    def device_count(self) -> int:
        """The number of its GPUs, or on the CPU that of its ranks."""
        return len(self.gpus) or self.size

    def alone(self) -> "Slot":
        """Returns a slot of one rank, with the GPUs of this one's first node."""
        if not self.nodes:
            return replace(self, size=1)
        first_node = replace(self.nodes[0], ranks=1)
        return replace(self, size=1, gpus=first_node.gpus, nodes=(first_node,))


def visible_gpus() -> list[Gpu]:
    """Returns the GPUs that CUDA would see here, in its order."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed in ("", "-1"):
        return []
    if not shutil.which("nvidia-smi") and not Path("/dev/nvidia0").exists():
        return []
    present = _present_gpus()
    if listed is None:
        return present
    visible = []
    for entry in listed.split(","):
        gpu = _gpu_named(entry.strip(), present)
        if gpu is None:  # CUDA, too, stops at the first entry that names nothing.
            break
        visible.append(gpu)
    return visible


def _present_gpus() -> list[Gpu]:
    try:
        done = subprocess.run(list(_QUERY), capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        done = subprocess.CompletedProcess(_QUERY, returncode=1, stdout=str(error), stderr="")
    if done.returncode not in (0, _NO_DEVICES):  # To go on would mean a night of training on the CPU.
        first_line = (done.stdout + done.stderr).strip().partition("\n")[0]
        raise GpusUnknown(
            f"nvidia-smi failed, so the GPUs are unknown: {first_line}\n"
            "  Fix the driver, or to train without GPUs, set resources.devices: cpu."
        )
    return [_parse_gpu(line) for line in done.stdout.splitlines() if line.count(",") == 4]


def _parse_gpu(line: str) -> Gpu:
    """Reads a line of nvidia-smi's answer, in which a number that it does not know is text such as `[N/A]`."""
    index, uuid, name, mebibytes, capability = (part.strip() for part in line.split(","))
    memory_bytes = int(mebibytes) * 2**20 if mebibytes.isdigit() else 0
    capability = re.sub(r"[^\d.]", "", capability)
    return Gpu(id=index, uuid=uuid, name=name, memory_bytes=memory_bytes, capability=float(capability or 8))


def _gpu_named(entry: str, present: list[Gpu]) -> Gpu | None:
    """Returns what an entry of CUDA_VISIBLE_DEVICES names: by an index, the start of a UUID, or as a MIG instance."""
    for gpu in present:
        if entry == gpu.id or (entry.startswith("GPU-") and gpu.uuid.startswith(entry)):
            return replace(gpu, id=entry)
    if entry.startswith("MIG-"):
        return Gpu(id=entry, uuid=entry)
    return None


def cores() -> int:
    """Returns how many CPU cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def has_bf16(slots: list[Slot]) -> bool:
    """Returns whether all of the slots' devices compute in bf16. Without GPUs or nodes, this host's CPU decides."""
    gpus: list[Gpu] = []
    nodes: list[Node] = []
    for slot in slots:
        gpus.extend(slot.gpus)
        nodes.extend(slot.nodes)
    if gpus:
        return all(gpu.capability >= 8 for gpu in gpus)
    if nodes:
        return all(node.bf16 for node in nodes)
    info = Path("/proc/cpuinfo")
    return info.exists() and re.search(r"\b(avx512_bf16|amx_bf16)\b", info.read_text()) is not None


def lock(slot: Slot) -> list[int] | None:
    """Claims the slot's GPUs against every other process on this host, until the returned descriptors are closed.

    A seat is claimed only against the same seat, and against a claim of the whole GPU. Returns None if any is taken.
    """
    if slot.nodes:  # A cluster's worker locks them on its own nodes.
        return []
    claims = {}
    for gpu in slot.gpus:
        if slot.seat is None:
            claims[gpu.uuid] = fcntl.LOCK_EX
        else:
            claims[gpu.uuid] = fcntl.LOCK_SH
            claims[f"{gpu.uuid}-seat-{slot.seat}"] = fcntl.LOCK_EX
    held: list[int] = []
    for name, kind in claims.items():
        held.append(_open_lock_file(name))
        try:
            fcntl.flock(held[-1], kind | fcntl.LOCK_NB)
        except BlockingIOError:
            unlock(held)
            return None
    return held


def _open_lock_file(name: str) -> int:
    # Not the temporary folder of the moment: drivers with different TMPDIRs must meet.
    folder = Path(os.environ.get("SWEEPER_LOCK_DIR") or "/tmp")
    path = folder / f"sweeper-{name.replace('/', '-')}.lock"
    flags = os.O_RDONLY
    if not path.exists():  # Another user's file in /tmp may be opened, but not with O_CREAT.
        flags |= os.O_CREAT
    return os.open(path, flags, 0o644)


def unlock(descriptors: list[int]) -> None:
    """Closes the descriptors that `lock` returned, and empties their list."""
    while descriptors:
        os.close(descriptors.pop())
