"""The few collectives that sweeper itself needs. Every rank must make each call."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sweeper.errors import RunError

# A rank waits in a collective while another loads or saves. `sweep.stall_timeout` is what ends a trial that hangs.
TIMEOUT = timedelta(hours=12)


def backend_for(device: str, offloads: bool) -> str:
    if device == "cpu":
        return "gloo"
    if offloads:  # those gradients are reduced in host memory, which NCCL cannot do
        return "cuda:nccl,cpu:gloo"
    return "nccl"


def _take_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RunError(f"torch {torch.__version__} cannot use this machine's GPUs. Install a matching CUDA build.")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


class Ranks:
    def __init__(self, device: str, expected: int, sharded: bool = False, offloads: bool = False) -> None:
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self.is_first = self.rank == 0
        if self.size != expected:
            raise RunError(f"{expected} ranks were asked for, but the launcher started {self.size}.")
        self.device = _take_device(device)
        self.backend = backend_for(device, offloads)
        if self.size > 1 or sharded:
            dist.init_process_group(self.backend, timeout=TIMEOUT, device_id=None if device == "cpu" else self.device)
        else:  # or accelerate would wrap a lone model in DDP, which copies its gradients at every step
            del os.environ["LOCAL_RANK"]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def broadcast(self, values: torch.Tensor) -> None:
        """Overwrites them with rank 0's."""
        if self.size > 1:
            dist.broadcast(values, 0)

    def gather(self, *values: float) -> list[list[float]]:
        """Returns each rank's values, in rank order."""
        if self.size == 1:
            return [list(map(float, values))]
        table = torch.zeros(self.size, len(values), dtype=torch.float64, device=self.device)
        table[self.rank] = torch.tensor(values, dtype=torch.float64)
        return list(self.total(table).tolist())

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def agree(self, value: int) -> int:
        """Returns rank 0's value. Only it reads decisions and clocks, or the ranks could part ways."""
        return int(self.gather(value)[0][0])

    def least(self, value: int) -> int:
        return int(min(values[0] for values in self.gather(value)))

    def barrier(self) -> None:
        self.gather(0)

    @contextlib.contextmanager
    def first_alone(self) -> Iterator[bool]:
        """Waits for all ranks before and after the block, and yields whether this is the one that does its work."""
        self.barrier()
        yield self.is_first
        self.barrier()
