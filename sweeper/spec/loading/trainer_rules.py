"""Refuses the settings that the built-in trainer cannot use together."""

from typing import Any

from pydantic import ValidationError

from sweeper.spec.loading import metrics, objectives, rewards
from sweeper.spec.loading.diagnostics import problem
from sweeper.spec.loading.document import Document, Key
from sweeper.spec.settings import Data, Model, Spec, Train
from sweeper.spec.space import Range, size_of
from sweeper.spec.strategies import STRATEGIES
from sweeper.spec.variants import LORA_SETTINGS


def check(spec: Spec, document: Document) -> None:
    """Checks the settings of one variant, and raises at the first mistake."""
    if spec.model is None:
        raise document.error(("model",), "model.name is required, unless command names your own script.")
    if spec.data is None:
        raise document.error(("data",), "data.train is required, unless command names your own script.")
    if spec.resumable:
        raise document.error(("resumable",), "resumable is for your own script. The built-in trainer always resumes.")
    rewards.check(spec, document)
    objectives.check(spec, document)
    metrics.check(spec, document)
    _check_search(spec, document)
    _check_beta(spec, document)
    if spec.train.task.rows != "labels":
        _check_data(spec, spec.data, document)
    if spec.train.method == "full":
        _check_full_fine_tuning(spec.model, document)
    _check_max_steps(spec, document)
    _check_resources(spec, document)
    _check_sharding(spec, document)


def _check_search(spec: Spec, document: Document) -> None:
    """Checks that each searched hyperparameter is not also fixed, and can take the searched values."""
    for name, dimension in spec.space.items():
        key: Key = ("search", name)
        if name in spec.train.model_fields_set:
            raise document.error(
                key,
                f"{name} is both searched and fixed ({document.where(('train', name))}). Remove one; "
                f"--set search.{name}=null removes this one.",
            )
        if isinstance(dimension, Range):
            if isinstance(Train.model_fields[name].default, bool | str):
                raise document.error(key, f"search.{name} is not a number, so it takes a list of choices.")
            values = [dimension.low, dimension.high]
        else:
            values = dimension
        for value in values:
            try:
                Train.model_validate({name: value})
            except ValidationError as error:
                raise document.error(key, problem(error.errors()[0], key)) from None


def _check_beta(spec: Spec, document: Document) -> None:
    """Refuses a beta of 0, with which a preference would teach nothing."""
    searched = spec.space.get("beta", [spec.train.beta])
    lowest = searched.low if isinstance(searched, Range) else min(map(float, searched))
    if lowest == 0 and spec.train.task.rows == "pairs":
        section = "search" if "beta" in spec.space else "train"
        raise document.error((section, "beta"), f"beta must be greater than 0 with objective: {spec.train.objective}.")


def _check_data(spec: Spec, data: Data, document: Document) -> None:
    """Keeps plain text apart from the settings of rows that have prompts."""
    roles = {*data.columns, *(data.template or ())} - {"keep"}
    is_text = data.format == "text" or "text" in roles
    has_prompts = data.format not in ("auto", "bare", "text") or bool(roles - {"text"})
    if is_text and has_prompts:
        raise document.error(("data", "columns"), "text stands alone: it cannot be mixed with other roles or formats.")
    if is_text:
        _check_plain_text(spec, data, document)
    if has_prompts and data.too_long == "split":
        raise document.error(("data", "too_long"), "too_long: split is for plain text only. Use truncate or drop.")


def _check_plain_text(spec: Spec, data: Data, document: Document) -> None:
    if data.system:
        raise document.error(("data", "system"), "plain text has no place for a system prompt. Remove data.system.")
    if data.loss_on == "completion":
        raise document.error(("data", "loss_on"), "plain text has no completion. Set loss_on: all.")
    name = next(iter(spec.measures_of("answers")), None)
    if name in spec.metrics:
        raise document.error(("metrics", name), f"{name} needs prompts and answers, not plain text.")
    if name is not None:
        raise document.error(("sweep", "metric"), f"{spec.sweep.metric} needs prompts and answers, not plain text.")


def _check_full_fine_tuning(model: Model, document: Document) -> None:
    if model.quantization not in ("auto", "none"):
        raise document.error(
            ("model", "quantization"),
            f"{model.quantization} weights cannot be tuned in full. Set quantization: none or method: lora.",
        )
    for section in ("train", "search"):
        for name in LORA_SETTINGS:
            if document.get(section, name) is not None:
                raise document.error((section, name), f"{name} has no effect with method: full. Remove it.")


def _check_max_steps(spec: Spec, document: Document) -> None:
    if "max_steps" in spec.search:
        key = ("search", "max_steps")
    elif spec.train.max_steps:
        key = ("train", "max_steps")
    else:
        return
    if size_of(spec.space.get("batch_size", [1])) > 1:
        raise document.error(
            key, "max_steps beside a searched batch_size would give trials unequal data. Use epochs, or fix batch_size."
        )
    if "epochs" in spec.search or spec.train.epochs != 1:
        raise document.error(key, "max_steps replaces epochs. Remove one.")


def _check_resources(spec: Spec, document: Document) -> None:
    """Checks that the strategy allows `offload` and `reuse_workers`."""
    resources = spec.resources
    strategy = resources.parallelism
    if resources.offload not in ("none", *strategy.offloads):
        fsdp_last = sorted(STRATEGIES.values(), key=lambda other: other.is_fsdp)
        needed = " or ".join(other.name for other in fsdp_last if resources.offload in other.offloads)
        reason = f"offload: {resources.offload} needs strategy {needed}, not {strategy.name}."
        raise document.error(("resources", "offload"), reason)
    if resources.reuse_workers is True and not strategy.is_reusable(spec.train.method):
        reason = "only LoRA under ddp or layers can reuse workers. Set reuse_workers: auto."
        raise document.error(("resources", "reuse_workers"), reason)


def _check_sharding(spec: Spec, document: Document) -> None:
    """Checks that the strategy can shard the weights, the optimiser and the adapters."""
    strategy = spec.resources.parallelism
    model, _ = spec.built_in()
    if not strategy.can_load(model.quantization):
        raise document.error(("model", "quantization"), f"{strategy.name} cannot shard int8 weights. Use nf4, or ddp.")
    key = ("resources", "strategy")
    unsupported = set(_values_tried(spec, "optimizer")) - {"adamw_torch_fused", "adamw_torch"}
    if strategy.is_sharded and unsupported:
        raise document.error(key, f"{strategy.name} cannot shard {min(unsupported)}. Use adamw_torch.")
    if strategy.shards_weights and True in _values_tried(spec, "use_dora"):
        raise document.error(key, f"use_dora needs whole weights. Use ddp or zero2, not {strategy.name}.")


def _values_tried(spec: Spec, name: str) -> list[Any]:
    """Returns a hyperparameter's searched choices, or else its one fixed value."""
    searched = spec.search.get(name)
    if isinstance(searched, list):
        return searched
    return [getattr(spec.train, name)]
