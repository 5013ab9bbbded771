"""Fits a trial into memory: a smaller micro-batch first, then activation checkpointing. Never its hyperparameters."""

import math
from typing import NamedTuple

from sweeper.spec.settings import Model, Resources
from sweeper.spec.trial import TrialSettings

# Beyond this many tokens in one pass a device is saturated, and more would only cost memory.
_GPU_TOKENS = 16_384
_CPU_TOKENS = 2_048

BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}  # of one number


class Rung(NamedTuple):
    """One way to run a trial. Each rung takes less memory than the one above it."""

    micro_batch_size: int
    activation_checkpointing: bool


def first_rung(settings: TrialSettings, on_gpu: bool, ranks: int, longest: int) -> Rung:
    """Returns the fastest rung that the spec allows, for examples of up to `longest` tokens."""
    size = settings.resources.micro_batch_size
    if size == "auto":
        tokens = _GPU_TOKENS if on_gpu else _CPU_TOKENS
        size = max(1, tokens // (longest * settings.task.sequences))
    examples_per_rank = math.ceil(settings.train.batch_size / ranks)
    return Rung(min(size, examples_per_rank), settings.resources.activation_checkpointing is True)


def step_down(resources: Resources, size: int, checkpointing: bool) -> Rung | None:
    """Returns the rung below a micro-batch of this `size`, or None if the spec leaves none."""
    if resources.micro_batch_size == "auto" and size > 1:
        return Rung(math.ceil(size / 2), checkpointing)
    if resources.activation_checkpointing == "auto" and not checkpointing:
        return Rung(size, activation_checkpointing=True)
    return None


def spare_bytes(resources: Resources, device_bytes: int, on_gpu: bool, short: bool) -> int:
    """Returns how much memory a trial may spend on speed alone. That is none if it is `short` of memory."""
    if short or resources.max_memory or not resources.parallelism.is_whole:
        return 0
    if on_gpu:
        return device_bytes // 10
    return min(device_bytes // 10, 2**31)  # A host's memory can be far more than its container's.


def stays_unpacked(model: Model, quantized_parameters: int, spare: int) -> bool:
    """Returns whether the 4-bit weights fit in `spare` bytes unpacked. bitsandbytes would unpack each twice a step."""
    return quantized_parameters * BYTES[model.dtype] <= spare


def logit_rows(vocabulary: int, on_gpu: bool) -> int:
    """Returns how many targets' logits the loss holds at once: a GiB of 32-bit ones on a GPU, and less on the CPU."""
    chunk_bytes = 2**30 if on_gpu else 2**27
    return max(1, chunk_bytes // (4 * vocabulary))
