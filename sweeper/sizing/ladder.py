"""The ways to run a trial, from the fastest to the one that takes the least memory. None changes its mathematics.

Memory goes first to doing without activation checkpointing, then to dequantised weights, and last to the micro-batch.
"""

import math
from typing import NamedTuple

from sweeper.spec.settings import Model, Resources
from sweeper.spec.trial import TrialSettings

# Beyond this many tokens in one pass a device is saturated, and more would only cost memory.
_GPU_TOKENS = 16_384
_CPU_TOKENS = 2_048

BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}  # of one number


class Rung(NamedTuple):
    """One way to run a trial."""

    micro_batch_size: int
    checkpointed_share: float = 0.0  # of the layers, whose activations are computed again for the backward pass
    unpacked: bool = False  # whether 4-bit weights stay dequantised. bitsandbytes would unpack each twice a pass

    def at_most(self, other: "Rung") -> "Rung":
        """Returns a rung that takes no more memory than either."""
        return Rung(
            min(self.micro_batch_size, other.micro_batch_size),
            max(self.checkpointed_share, other.checkpointed_share),
            self.unpacked and other.unpacked,
        )


def first_rung(settings: TrialSettings, on_gpu: bool, ranks: int, longest: int) -> Rung:
    """Returns the fastest rung that the spec allows, for examples of up to `longest` tokens."""
    size = settings.resources.micro_batch_size
    if size == "auto":
        tokens = _GPU_TOKENS if on_gpu else _CPU_TOKENS
        size = max(1, tokens // (longest * settings.task.sequences))
    examples_per_rank = math.ceil(settings.train.examples_per_step / ranks)
    return Rung(
        min(size, examples_per_rank),
        checkpointed_share=checkpointed_shares(settings.resources)[0],
        unpacked=settings.model.quantization in ("nf4", "fp4") and settings.strategy.is_whole,
    )


def checkpointed_shares(resources: Resources) -> list[float]:
    """Returns the shares of layers that may be checkpointed, the smallest first."""
    if resources.activation_checkpointing == "auto":
        return [0.0, 0.25, 0.5, 0.75, 1.0]
    return [float(resources.activation_checkpointing)]


def micro_batch_sizes(resources: Resources, largest: int) -> list[int]:
    """Returns the sizes that may be tried, the largest first."""
    sizes = [largest]
    while resources.micro_batch_size == "auto" and sizes[-1] > 1:
        sizes.append(math.ceil(sizes[-1] / 2))
    return sizes


def step_down(resources: Resources, rung: Rung) -> Rung | None:
    """Returns the rung to try once this one has run out of memory, or None if the spec leaves none."""
    if smaller := micro_batch_sizes(resources, rung.micro_batch_size)[1:]:
        return rung._replace(micro_batch_size=smaller[0])
    if rung.unpacked:
        return rung._replace(unpacked=False)
    if resources.activation_checkpointing == "auto" and rung.checkpointed_share < 1:
        share = min(rung.checkpointed_share + 0.5, 1.0)  # a long stride, since each try loads the model again
        return rung._replace(checkpointed_share=share)
    return None


def spare_bytes(resources: Resources, device_bytes: int, on_gpu: bool) -> int:
    """Returns how much memory a trial may spend on speed without an estimate of what it needs."""
    if resources.max_memory or not resources.parallelism.is_whole:
        return 0
    if on_gpu:
        return device_bytes // 10
    return min(device_bytes // 10, 2**31)  # A host's memory can be far more than its container's.


def unpacked_bytes(model: Model, quantized_parameters: int) -> int:
    return quantized_parameters * BYTES[model.dtype]


def logit_rows(vocabulary: int, on_gpu: bool) -> int:
    """Returns how many targets' logits the loss holds at once: a GiB of 32-bit ones on a GPU, and less on the CPU."""
    chunk_bytes = 2**30 if on_gpu else 2**27
    return max(1, chunk_bytes // (4 * vocabulary))
