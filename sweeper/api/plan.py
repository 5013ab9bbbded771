"""`plan`: what should fit where, before anything is downloaded or loaded."""

import math
from dataclasses import dataclass
from typing import Any

import psutil
from pydantic import TypeAdapter, ValidationError

from sweeper.data.prepare import prepare
from sweeper.data.prepared import Prepared, TrainedLengths
from sweeper.driver.tools import model_shapes
from sweeper.errors import InputError
from sweeper.launchers import local
from sweeper.launchers.devices import Gpu, Slot
from sweeper.models.architectures import check_objective
from sweeper.models.model_files import ModelFiles
from sweeper.protocol.messages import Params
from sweeper.search.budget import most_parked
from sweeper.session.inputs import located, quiet_libraries, require_eval_set
from sweeper.session.preflight.precision import with_dtype, with_quantization
from sweeper.session.variants import Variants
from sweeper.sizing.estimate import Estimator, Shape, checkpoint_bytes, trials_that_fit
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
    """Returns the first variant's plan. Where variants are searched, all of theirs are under `variants`.

    `gpus` and `gpu_memory` describe another machine. With `longest`, the data is not read.
    """
    spec, _ = load_with_folder(source, overrides, inputs=longest is None)
    if not spec.kind.knows_training:
        raise InputError("This spec runs your own script, so sweeper does not know its model.")
    slots = _slots(spec, gpus, gpu_memory)
    require_eval_set(spec)
    variants = Variants(spec, None, lambda line: None)
    plans = {}
    for variant in variants.sound():
        with variants.tolerated(variant):
            plans[variant.key] = _plan_variant(variant.spec, slots, longest)
    if spec.is_plain:
        (only_plan,) = plans.values()
        return only_plan
    named = [planned | {"variant": spec.variant(key).label} for key, planned in plans.items()]
    left_out = [{"variant": spec.variant(key).label, "fault": fault} for key, fault in variants.faults.items()]
    return named[0] | {"variants": named + left_out}


@dataclass(frozen=True)
class _Lengths:
    """What is known of the examples' lengths."""

    longest: int  # in tokens
    origin: str  # says where that number comes from
    target_share: float = 1.0  # of the tokens
    prepared: Prepared | None = None  # if the data was read


@dataclass(frozen=True)
class _Planner:
    """Fits one variant's trials onto the devices of a slot."""

    spec: Spec
    slot: Slot
    device_bytes: int
    lengths: _Lengths

    @property
    def planned_trials(self) -> int:
        """The trials among which a GPU's memory is divided beforehand."""
        return 1 if self.spec.resources.trials_per_device == "auto" else self.slot.seats

    def trials_per_device(self, largest: dict[str, Any]) -> int:
        """Returns how many trials share a GPU. For `auto`, that is the most that the `largest` estimate allows."""
        if self.slot.seats == 1 or self.spec.resources.trials_per_device != "auto":
            return self.slot.seats
        allocated = largest["estimated_bytes"] - largest["estimated_parts"]["runtime"]
        return min(self.slot.seats, trials_that_fit(allocated, self.spec.resources.capped(self.device_bytes)))

    def fit(self, point: Params, shape: Shape, strategy: str, offload: str) -> dict[str, Any]:
        """Returns the layout that a trial with these values would take, and its memory."""
        spec = self.spec.with_settings({"resources.strategy": strategy, "resources.offload": offload})
        settings = TrialSettings.of(spec, point)
        estimator = Estimator(
            shape=shape,
            settings=settings,
            on_gpu=bool(self.slot.gpus),
            devices=self.slot.size,
            device_bytes=self.device_bytes,
            longest=self.lengths.longest,
            target_share=self.lengths.target_share,
            planned_trials=self.planned_trials,
        )
        layout = estimator.first_fit()
        parts = estimator.peak(layout)
        total = sum(parts.values())
        examples_at_once = layout.ranks * layout.rung.micro_batch_size
        return {
            "device": layout.device,
            "strategy": strategy,
            "offload": offload,
            "ranks": layout.ranks,
            "micro_batch_size": layout.rung.micro_batch_size,
            "activation_checkpointing": layout.rung.checkpointed_share > 0,
            "checkpointed_share": layout.rung.checkpointed_share,
            "unpacked": layout.rung.unpacked,
            "batch_size": settings.train.batch_size,
            "accumulation": math.ceil(settings.train.examples_per_step / examples_at_once),
            "estimated_bytes": total,
            "estimated_parts": parts,
            "fits": total <= estimator.usable_bytes,
            "trainable_parameters": shape.trainable,
        }

    def fit_extremes(self, points: list[Params], shapes: list[Shape]) -> list[dict[str, Any]]:
        """Fits each point under the spec's own strategy."""
        resources = self.spec.resources
        return [
            {"params": point} | self.fit(point, shape, resources.strategy, resources.offload)
            for point, shape in zip(points, shapes, strict=True)
        ]

    def fit_strategies(self, point: Params, shape: Shape) -> list[dict[str, Any]]:
        """Fits one point under each strategy that suits the slot and can load the model."""
        model, _ = self.spec.built_in()
        fits = []
        for strategy in STRATEGIES.values():
            if not (strategy.suits(len(self.slot.gpus)) and strategy.can_load(model.quantization)):
                continue
            if strategy.is_sharded and self.spec.train.task.learns_from_rewards:
                continue
            offloads = ["none"]
            if self.slot.gpus:
                offloads += strategy.suggested
            fits += [self.fit(point, shape, strategy.name, offload) for offload in offloads]
        return fits


def _plan_variant(spec: Spec, slots: list[Slot], longest: int | None) -> dict[str, Any]:
    with quiet_libraries():
        spec, files = located(spec, None)
        check_objective(spec, files.config)
        spec = with_quantization(spec, None, files, lambda line: None)
        spec = with_dtype(spec, None, slots, files)
        lengths = _lengths(spec, files, longest)
    model, _ = spec.built_in()
    points = extremes(spec.space)
    shapes = model_shapes(spec, files.path, points, lengths.prepared)
    device_bytes = _device_bytes(slots)
    planner = _Planner(spec=spec, slot=slots[0], device_bytes=device_bytes, lengths=lengths)
    checkpoint = checkpoint_bytes(max(shape.trainable for shape in shapes))
    parked = most_parked(spec)
    fitted = planner.fit_extremes(points, shapes)
    trials_per_device = planner.trials_per_device(max(fitted, key=lambda fit: fit["estimated_bytes"]))
    return {
        "parameters": shapes[0].parameters,
        "expert_parameters": shapes[0].experts,
        "dtype": model.dtype,
        "quantization": model.quantization,
        "longest": lengths.longest,
        "longest_from": lengths.origin,
        "device_bytes": spec.resources.capped(device_bytes),
        "trials_per_device": spec.resources.trials_per_device,
        "most_trials_per_device": trials_per_device,
        "trials_at_once": len(slots) * planner.planned_trials,
        "checkpoint_bytes": checkpoint,
        "parked": parked,
        "parked_bytes": parked * checkpoint,
        "extremes": fitted,
        "strategies": planner.fit_strategies(points[-1], shapes[-1]),
    }


def _slots(spec: Spec, gpus: int | None, gpu_memory: str | None) -> list[Slot]:
    """Returns this machine's slots, or those of the machine that the options describe."""
    if gpus is None and gpu_memory is None:
        try:
            slots, _ = local.find_slots(spec.resources)
        except InputError as error:
            raise InputError(f"{error}\n  To plan for another machine: --gpus 8 --gpu-memory 80GiB") from None
        return slots
    try:
        size = TypeAdapter(Size).validate_python(gpu_memory)
    except ValidationError:
        raise InputError("Describe the GPUs with their number and size: --gpus 8 --gpu-memory 80GiB") from None
    described = [Gpu(str(index), str(index), memory_bytes=size) for index in range(gpus or 1)]
    resources = spec.with_settings({"resources.devices": "gpu"}).resources
    slots, _ = local.find_slots(resources, gpus=described)
    return slots


def _device_bytes(slots: list[Slot]) -> int:
    """Returns a GPU's memory, or else one rank's share of the host's."""
    slot = slots[0]
    if slot.gpus:
        return slot.gpus[0].memory_bytes
    return psutil.virtual_memory().total // (slot.size * len(slots))


def _lengths(spec: Spec, files: ModelFiles, longest: int | None) -> _Lengths:
    """Takes the `longest` that was given, or else measures the data, or else goes by `data.max_length`."""
    if longest:
        return _Lengths(longest=longest, origin="as given")
    try:
        prepared = prepare(spec, files)
    except InputError as error:
        _, data = spec.built_in()
        if data.max_length == "auto":  # A model's whole context would say nothing of these rows.
            raise InputError(f"{error}\n  To plan without the data, give --longest TOKENS.") from None
        return _Lengths(longest=data.max_length, origin=f"data.max_length, since: {str(error).splitlines()[0]}")
    lengths = TrainedLengths.of(prepared, spec)
    origin = "a prompt with its longest answer" if spec.train.task.learns_from_rewards else "in the data"
    return _Lengths(longest=lengths.longest, origin=origin, target_share=lengths.target_share, prepared=prepared)
