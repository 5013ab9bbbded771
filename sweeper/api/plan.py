"""`plan`: what should fit where, before anything is downloaded or loaded."""

import math
from typing import Any

import psutil
from pydantic import TypeAdapter, ValidationError

from sweeper.data.models import ModelFiles
from sweeper.data.prepare import prepare
from sweeper.driver import out_of_memory
from sweeper.driver.tools import model_shape
from sweeper.errors import InputError
from sweeper.launchers import local
from sweeper.launchers.devices import Gpu, Slot
from sweeper.results.memory import Layout, Shape, estimate
from sweeper.session.inputs import locate_model, quiet_libraries
from sweeper.session.preflight import with_dtype
from sweeper.spec.loading import Overrides, SpecSource, load_with_folder
from sweeper.spec.settings import Spec, Train
from sweeper.spec.space import extremes
from sweeper.spec.values import Size

USABLE = 0.9  # of a device's memory: the rest goes to fragmentation
_STRATEGIES = [("ddp", "none"), ("zero2", "none"), ("zero2", "optimizer"), ("fsdp", "none"), ("zero3", "none")]
_STRATEGIES += [("zero3", "all")]


def plan(
    source: SpecSource,
    overrides: Overrides = (),
    *,
    gpus: int | None = None,
    gpu_memory: str | None = None,
    longest: int | None = None,
) -> dict[str, Any]:
    """`gpus` and `gpu_memory` describe another machine. With `longest`, the data is not read."""
    spec = load_with_folder(source, overrides, inputs=longest is None)[0]
    if spec.command:
        raise InputError("This spec runs your own script, so sweeper does not know its model.")
    slots = _slots(spec, gpus, gpu_memory)
    with quiet_libraries():
        files = locate_model(spec, None)
        spec = with_dtype(spec, None, slots, files)
        longest, share, note = (longest, 1.0, "as given") if longest else _lengths(spec, files)
    shape, slot = Shape(**model_shape(files.path, spec.built_in()[0].trust_remote_code)), slots[0]
    present = slot.gpus[0].memory_bytes if slot.gpus else psutil.virtual_memory().total // (slot.size * len(slots))
    limit, resources = min(present, spec.resources.max_memory or present), spec.resources

    def fitted(train: Train, strategy: str, offload: str) -> dict[str, Any]:
        """Steps down as a trial that runs out of memory does."""
        size = first = out_of_memory.first_micro_batch(spec, slot, longest, train.batch_size)
        under = resources.model_copy(update={"strategy": strategy})
        checkpointing = resources.activation_checkpointing is True
        while True:
            layout = Layout("gpu" if slot.gpus else "cpu", strategy, offload, slot.size, size, checkpointing)
            spare = under.spare_bytes(present, bool(slot.gpus), short=size < first or checkpointing)
            parts = estimate(shape, spec.built_in()[0], train, layout, longest, share, spare)
            fits = sum(parts.values()) <= USABLE * limit
            if fits or (smaller := out_of_memory.step_down(spec, size, checkpointing)) is None:
                break
            size, checkpointing = smaller
        accumulation = math.ceil(train.batch_size / (slot.size * layout.micro_batch_size))
        batch = {"batch_size": train.batch_size, "accumulation": accumulation}
        memory = {"estimated_bytes": sum(parts.values()), "estimated_parts": parts, "fits": fits}
        return vars(layout) | batch | memory | {"trainable_parameters": shape.trainable(train)}

    points = extremes(spec.search)
    return {
        "parameters": shape.parameters,
        "dtype": spec.built_in()[0].dtype,
        "quantization": spec.built_in()[0].quantization,
        "longest": longest,
        "longest_from": note,
        "device_bytes": limit,
        "trials_at_once": len(slots),
        "extremes": [
            {"params": point} | fitted(spec.train_with(point), resources.strategy, resources.offload)
            for point in points
        ],
        "strategies": [
            fitted(spec.train_with(points[-1]), strategy, offload)
            for strategy, offload in _STRATEGIES
            if (slot.gpus or (strategy != "fsdp" and offload == "none"))
            and (spec.built_in()[0].quantization != "int8" or strategy in ("ddp", "zero2"))
        ],
    }


def _slots(spec: Spec, count: int | None, memory: str | None) -> list[Slot]:
    if count is None and memory is None:
        try:
            return local.find_slots(spec.resources)[0]
        except InputError as error:
            raise InputError(f"{error}\n  To plan for another machine: --gpus 8 --gpu-memory 80GiB") from None
    try:
        size = TypeAdapter(Size).validate_python(memory)
    except ValidationError:
        raise InputError("Describe the GPUs with their number and size: --gpus 8 --gpu-memory 80GiB") from None
    described = [Gpu(str(index), str(index), memory_bytes=size) for index in range(count or 1)]
    return local.find_slots(spec.with_settings({"resources.devices": "gpu"}).resources, gpus=described)[0]


def _lengths(spec: Spec, files: ModelFiles) -> tuple[int, float, str]:
    """The longest example, the share of tokens that are targets, and where those come from."""
    try:
        summary = prepare(spec, files).summary()
    except InputError as error:
        return spec.built_in()[1].max_length, 1.0, f"data.max_length, since: {str(error).splitlines()[0]}"
    train = summary["train"]
    return max(train["longest"], summary["eval"]["longest"]), train["target_tokens"] / train["tokens"], "in the data"
