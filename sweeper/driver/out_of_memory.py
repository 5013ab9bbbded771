"""Fits a trial into memory: a smaller micro-batch first, then activation checkpointing. Never its hyperparameters."""

import math
from collections.abc import Iterable

from sweeper.launchers.devices import Slot
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord

# Beyond this many tokens in one pass a device is saturated, and more would only cost memory.
_GPU_TOKENS, _CPU_TOKENS = 16_384, 2_048


def hardware_of(spec: Spec, slot: Slot) -> str:
    device = f"{slot.gpus[0].name} {slot.gpus[0].memory_bytes}" if slot.gpus else "cpu"
    shaping = {"strategy", "offload", "max_memory", "micro_batch_size", "activation_checkpointing", "packing"}
    return f"{slot.size} x {device}, {spec.resources.model_dump_json(include=shaping)}"


def first_micro_batch(spec: Spec, slot: Slot, longest: int, batch_size: int) -> int:
    size = spec.resources.micro_batch_size
    if size == "auto":
        size = max(1, (_GPU_TOKENS if slot.gpus else _CPU_TOKENS) // longest)
    return min(size, math.ceil(batch_size / slot.size))


def fit(spec: Spec, slot: Slot, longest: int, trial: TrialRecord, others: Iterable[TrialRecord]) -> None:
    """A trial that goes on where it was keeps its layout, and so its exact numbers."""
    resources, hardware = spec.resources, hardware_of(spec, slot)
    if trial.hardware == hardware:
        return
    size = first_micro_batch(spec, slot, longest, spec.train_with(trial.params).batch_size)
    checkpointing = resources.activation_checkpointing is True
    for other in others:  # only lessons that then worked: one hopeless trial must not slow all the rest
        if other.ran_out and other.hardware == hardware and other.history and other.state not in ("oom", "paused"):
            size = min(size, other.micro_batch_size or size)
            checkpointing |= other.activation_checkpointing
    trial.micro_batch_size = size
    trial.activation_checkpointing, trial.hardware, trial.ran_out = checkpointing, hardware, False


def shrink(spec: Spec, trial: TrialRecord) -> str | None:
    """Takes the next step down and describes it; None if there is none."""
    if spec.command or trial.started is None:  # the model itself did not fit
        return None
    trial.ran_out = True
    size = trial.micro_batch_size or 1
    if (smaller := step_down(spec, size, trial.activation_checkpointing)) is None:
        return None
    trial.micro_batch_size, trial.activation_checkpointing = smaller
    return f"micro-batch {trial.micro_batch_size}" if trial.micro_batch_size < size else "activation checkpointing"


def step_down(spec: Spec, size: int, checkpointing: bool) -> tuple[int, bool] | None:
    """The micro-batch size and checkpointing to try next, if the spec leaves any."""
    if spec.resources.micro_batch_size == "auto" and size > 1:
        return math.ceil(size / 2), checkpointing
    if spec.resources.activation_checkpointing == "auto" and not checkpointing:
        return size, True
    return None


def advice(spec: Spec, trial: TrialRecord, longest: int) -> str:
    if spec.command:
        return "ran out of memory.\n  Narrow the search, or make the script accumulate gradients."
    if trial.started is None:
        return (
            "ran out of memory while loading the model.\n  Use model.quantization: nf4, or shard it over more devices "
            "with resources.strategy: fsdp or zero3."
        )
    fixed = [
        name for name in ("micro_batch_size", "activation_checkpointing") if getattr(spec.resources, name) != "auto"
    ]
    first = f"Set resources.{fixed[0]}: auto. " if fixed else ""
    return (
        f"ran out of memory at micro-batch {trial.micro_batch_size} (longest example: {longest:,} tokens).\n  {first}"
        "More GPUs will not help: each holds a whole example. Lower data.max_length, or set resources.offload."
    )
