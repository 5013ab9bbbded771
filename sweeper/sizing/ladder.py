"""Fits a trial into memory: a smaller micro-batch first, then activation checkpointing. Never its hyperparameters."""

import math

from sweeper.spec.settings import Model, Resources
from sweeper.spec.trial import TrialSettings

# Beyond this many tokens in one pass a device is saturated, and more would only cost memory.
_GPU_TOKENS, _CPU_TOKENS = 16_384, 2_048
BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}


def first_rung(settings: TrialSettings, on_gpu: bool, ranks: int, longest: int) -> tuple[int, bool]:
    """The micro-batch size, and whether activations are checkpointed."""
    size = settings.resources.micro_batch_size
    if size == "auto":
        size = max(1, (_GPU_TOKENS if on_gpu else _CPU_TOKENS) // (longest * settings.task.sequences))
    return min(size, math.ceil(settings.train.batch_size / ranks)), settings.resources.activation_checkpointing is True


def step_down(resources: Resources, size: int, checkpointing: bool) -> tuple[int, bool] | None:
    """The next rung, if the spec leaves any."""
    if resources.micro_batch_size == "auto" and size > 1:
        return math.ceil(size / 2), checkpointing
    return (size, True) if resources.activation_checkpointing == "auto" and not checkpointing else None


def spare_bytes(resources: Resources, device_bytes: int, on_gpu: bool, short: bool) -> int:
    """What a trial may spend on speed alone. A host's memory can be far more than its container's."""
    if short or resources.max_memory or not resources.parallelism.is_whole:
        return 0
    return device_bytes // 10 if on_gpu else min(device_bytes // 10, 2**31)


def stays_unpacked(model: Model, quantized_parameters: int, spare: int) -> bool:
    """bitsandbytes unpacks each 4-bit weight twice a step. A small model's can simply stay unpacked."""
    return quantized_parameters * BYTES[model.dtype] <= spare


def logit_rows(vocabulary: int, on_gpu: bool) -> int:
    """How many targets' logits the loss holds at once: a GiB of them on a GPU, in 32 bits, and less on the CPU."""
    return max(1, (2**30 if on_gpu else 2**27) // (4 * vocabulary))
