"""`plan`: what should fit where, before anything is downloaded or loaded."""

import math
from typing import Any

import psutil
from pydantic import TypeAdapter, ValidationError

from sweeper.data.models import ModelFiles
from sweeper.data.prepare import prepare
from sweeper.driver.tools import model_shape
from sweeper.errors import InputError
from sweeper.launchers import local
from sweeper.launchers.devices import Gpu, Slot
from sweeper.session.inputs import locate_model, quiet_libraries
from sweeper.session.preflight import with_dtype
from sweeper.sizing import ladder
from sweeper.sizing.estimate import Layout, Shape, estimate
from sweeper.spec.loading import Overrides, SpecSource, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.spec.space import extremes
from sweeper.spec.strategies import STRATEGIES
from sweeper.spec.trial import TrialSettings
from sweeper.spec.values import Size

USABLE = 0.9  # of a device's memory: the rest goes to fragmentation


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
    if not spec.kind.knows_training:
        raise InputError("This spec runs your own script, so sweeper does not know its model.")
    slots = _slots(spec, gpus, gpu_memory)
    with quiet_libraries():
        files = locate_model(spec, None)
        spec = with_dtype(spec, None, slots, files)
        longest, share, note = (longest, 1.0, "as given") if longest else _lengths(spec, files)
    shape, slot = Shape(**model_shape(files.path, spec.built_in()[0].trust_remote_code)), slots[0]
    present = slot.gpus[0].memory_bytes if slot.gpus else psutil.virtual_memory().total // (slot.size * len(slots))
    limit, resources = min(present, spec.resources.max_memory or present), spec.resources

    def fitted(point: dict[str, Any], strategy: str, offload: str) -> dict[str, Any]:
        """Steps down as a trial that runs out of memory does."""
        under = spec.with_settings({"resources.strategy": strategy, "resources.offload": offload})
        settings = TrialSettings.of(under, point)
        rung = first = ladder.first_rung(settings, bool(slot.gpus), slot.size, longest)
        while True:
            layout = Layout("gpu" if slot.gpus else "cpu", slot.size, *rung)
            spare = ladder.spare_bytes(under.resources, present, bool(slot.gpus), short=rung != first or rung[1])
            parts = estimate(shape, settings, layout, longest, share, spare)
            fits = sum(parts.values()) <= USABLE * limit
            if fits or (lower := ladder.step_down(resources, *rung)) is None:
                break
            rung = lower
        train, found = (
            settings.train,
            {"device": layout.device, "strategy": strategy, "offload": offload} | vars(layout),
        )
        found |= {"batch_size": train.batch_size, "accumulation": math.ceil(train.batch_size / (slot.size * rung[0]))}
        found |= {"estimated_bytes": sum(parts.values()), "estimated_parts": parts, "fits": fits}
        return found | {"trainable_parameters": shape.trainable(train)}

    points = extremes(spec.search)
    return {
        "parameters": shape.parameters,
        "dtype": spec.built_in()[0].dtype,
        "quantization": spec.built_in()[0].quantization,
        "longest": longest,
        "longest_from": note,
        "device_bytes": limit,
        "trials_at_once": len(slots),
        "extremes": [{"params": point} | fitted(point, resources.strategy, resources.offload) for point in points],
        "strategies": [
            fitted(points[-1], name, offload)
            for name, strategy in STRATEGIES.items()
            if (slot.gpus or not strategy.needs_gpus) and strategy.can_load(spec.built_in()[0].quantization)
            for offload in ("none", *(strategy.suggested if slot.gpus else ()))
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
