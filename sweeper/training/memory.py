"""A rank's memory: its peak, and its cap."""

import contextlib
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch


@dataclass(frozen=True)
class TrialSize:
    """What a trial's memory grows with, among the trials of one worker."""

    micro_batch_size: int
    trainable_parameters: int

    def is_within(self, other: "TrialSize") -> bool:
        return (
            self.micro_batch_size <= other.micro_batch_size and self.trainable_parameters <= other.trainable_parameters
        )


def device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return psutil.virtual_memory().available  # other ranks share it


def free_bytes(device: torch.device) -> int:
    """Returns what this rank could still allocate on its GPU, beside whatever else runs there."""
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return int(free)


def idle_bytes(device: torch.device) -> int:
    """Returns how far this rank is below its peak on a GPU. Between steps, that is the room of the activations."""
    if device.type != "cuda":
        return 0
    return int(torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device))


def _gpus(device: torch.device) -> list[torch.device]:
    """Returns this rank's GPUs. A lone rank has all that it sees."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(max(map(torch.cuda.max_memory_allocated, _gpus(device))))
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        for gpu in _gpus(device):
            torch.cuda.reset_peak_memory_stats(gpu)
    else:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def check_cap(device: torch.device, limit: int | None) -> None:
    if limit is None or device.type != "cpu":
        return
    peak = peak_bytes(device)
    if peak > limit:
        raise MemoryError(f"reached {peak / 2**30:.2f} GiB, above resources.max_memory ({limit / 2**30:.2f} GiB)")


def cap(device: torch.device, limit: int, fail: Callable[[BaseException], None]) -> None:
    if device.type == "cuda":
        for gpu in _gpus(device):
            torch.cuda.set_per_process_memory_fraction(min(1.0, limit / device_bytes(gpu)), gpu)
        return

    # An rlimit would count address space that is never touched, so resident memory is watched instead.
    def watch() -> None:
        try:
            while True:
                check_cap(device, limit)
                time.sleep(0.02)
        except MemoryError as error:
            fail(error)

    threading.Thread(target=watch, daemon=True).start()
