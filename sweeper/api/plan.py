"""`plan`: what should fit where, before anything is downloaded or loaded."""

import math
from typing import Any

import psutil
from pydantic import TypeAdapter, ValidationError

from sweeper.data.prepare import prepare
from sweeper.data.prepared import Prepared
from sweeper.driver.tools import model_shapes
from sweeper.errors import InputError
from sweeper.launchers import local
from sweeper.launchers.devices import Gpu, Slot
from sweeper.models.architectures import check_objective
from sweeper.models.model_files import ModelFiles
from sweeper.search.budget import most_parked
from sweeper.session.inputs import located, quiet_libraries
from sweeper.session.preflight.precision import with_dtype, with_quantization
from sweeper.session.variants import Variants
from sweeper.sizing.estimate import Estimator, checkpoint_bytes
from sweeper.spec.loading import Overrides, SpecSource, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.spec.space import extremes
from sweeper.spec.strategies import STRATEGIES
from sweeper.spec.trial import TrialSettings
from sweeper.spec.values import Size


def plan(
    source: SpecSource,
    overrides: Overrides = (),
    *,
    gpus: int | None = None,
    gpu_memory: str | None = None,
    longest: int | None = None,
) -> dict[str, Any]:
    """`gpus` and `gpu_memory` describe another machine. With `longest`, the data is not read.

    It is the first variant's plan. Where variants are searched, all of theirs are under `variants`.
    """
    spec = load_with_folder(source, overrides, inputs=longest is None)[0]
    if not spec.kind.knows_training:
        raise InputError("This spec runs your own script, so sweeper does not know its model.")
    slots = _slots(spec, gpus, gpu_memory)
    variants = Variants(spec, None, lambda line: None)
    plans = []
    for variant in variants.sound():
        with variants.tolerated(variant):
            plans.append((variant.label, _plan(variant.spec, slots, longest)))
    if spec.is_plain:
        return plans[0][1]
    named = [planned | {"variant": label} for label, planned in plans]
    left_out = [{"variant": spec.variant(key).label, "fault": why} for key, why in variants.faults.items()]
    return named[0] | {"variants": named + left_out}


def _plan(spec: Spec, slots: list[Slot], longest: int | None) -> dict[str, Any]:
    with quiet_libraries():
        spec, files = located(spec, None)
        check_objective(spec, files.config)
        spec = with_dtype(with_quantization(spec, None, files, lambda line: None), None, slots, files)
        longest, share, note, prepared = (longest, 1.0, "as given", None) if longest else _lengths(spec, files)
    points, slot, resources = extremes(spec.space), slots[0], spec.resources
    shapes, quantization = model_shapes(spec, files.path, points, prepared), spec.built_in()[0].quantization
    present = slot.gpus[0].memory_bytes if slot.gpus else psutil.virtual_memory().total // (slot.size * len(slots))

    def fitted(index: int, strategy: str, offload: str) -> dict[str, Any]:
        under = spec.with_settings({"resources.strategy": strategy, "resources.offload": offload})
        settings = TrialSettings.of(under, points[index])
        estimator = Estimator(shapes[index], settings, bool(slot.gpus), slot.size, present, longest, share)
        layout, batch_size = estimator.first_fit(), settings.train.batch_size
        parts, passes = estimator.peak(layout), math.ceil(batch_size / (layout.ranks * layout.micro_batch_size))
        found = {"device": layout.device, "strategy": strategy, "offload": offload} | vars(layout)
        found |= {"batch_size": batch_size, "accumulation": passes, "estimated_bytes": sum(parts.values())}
        found |= {"estimated_parts": parts, "fits": sum(parts.values()) <= estimator.usable_bytes}
        return found | {"trainable_parameters": shapes[index].trainable}

    offered = [each for each in STRATEGIES.values() if each.suits(len(slot.gpus)) and each.can_load(quantization)]
    checkpoint, parked = checkpoint_bytes(max(shape.trainable for shape in shapes)), most_parked(spec)
    return {
        "parameters": shapes[0].parameters,
        "expert_parameters": shapes[0].experts,
        "dtype": spec.built_in()[0].dtype,
        "quantization": quantization,
        "longest": longest,
        "longest_from": note,
        "device_bytes": min(present, resources.max_memory or present),
        "trials_at_once": len(slots),
        "checkpoint_bytes": checkpoint,
        "parked": parked,
        "parked_bytes": parked * checkpoint,
        "extremes": [
            {"params": point} | fitted(index, resources.strategy, resources.offload)
            for index, point in enumerate(points)
        ],
        "strategies": [
            fitted(-1, strategy.name, offload)
            for strategy in offered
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


def _lengths(spec: Spec, files: ModelFiles) -> tuple[int, float, str, Prepared | None]:
    """The longest example, the share of tokens that are targets, where those come from, and the tokens."""
    try:
        prepared = prepare(spec, files)
    except InputError as error:
        limit = spec.built_in()[1].max_length
        if limit == "auto":  # a model's whole context would say nothing of these rows
            raise InputError(f"{error}\n  To plan without the data, give --longest TOKENS.") from None
        return limit, 1.0, f"data.max_length, since: {str(error).splitlines()[0]}", None
    summary = prepared.read_summary()
    longest = max(summary.train.longest, summary.eval.longest)
    return longest, summary.train.target_tokens / summary.train.tokens, "in the data", prepared
