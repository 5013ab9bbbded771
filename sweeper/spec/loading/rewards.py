"""Settles `train.rewards`, and refuses what `objective: grpo` cannot work with."""

from typing import Any

from sweeper.errors import suggest
from sweeper.spec.loading.document import Document
from sweeper.spec.metrics import METRICS
from sweeper.spec.objectives import GRPO, REWARD
from sweeper.spec.settings import Measure, Spec

_REWARDS = ("train", "rewards")
_ON_ANSWERS = [name for name, metric in METRICS.items() if metric.needs == "answers"]


def settle(document: Document) -> None:
    """Writes the rewards as a mapping. They may be a name or a list of names, and by default are `sweep.metric`."""
    if document.get("train", "objective") != GRPO.name:
        return
    rewards = _written_or_default(document)
    if isinstance(rewards, list) and all(isinstance(name, str) for name in rewards):
        rewards = {name: -1 if _is_minimized(document, name) else 1 for name in rewards}
    if isinstance(rewards, dict):  # an empty value is how `--set` takes one out
        removed = {name for name in rewards if rewards[name] is None and (*_REWARDS, name) in document.overridden}
        rewards = {name: weight for name, weight in rewards.items() if name not in removed}
    document.values["train"]["rewards"] = rewards or {}


def _written_or_default(document: Document) -> Any:
    rewards = document.get(*_REWARDS)
    metric = document.get("sweep", "metric")
    if not rewards and metric != REWARD:
        rewards = metric
    if isinstance(rewards, str):
        return [rewards]
    return rewards


def _is_minimized(document: Document, name: str) -> bool:
    if name == document.get("sweep", "metric") and document.get("sweep", "direction") == "minimize":
        return True
    return bool(document.get("metrics", name, "direction") == "minimize")


def check(spec: Spec, document: Document) -> None:
    if not spec.train.task.learns_from_rewards:
        _refuse_reward_functions(spec, document)
        return
    _check_rewards(spec, document)
    _check_training(spec, document)
    _check_resources(spec, document)


def _refuse_reward_functions(spec: Spec, document: Document) -> None:
    for name, measure in spec.metrics.items():
        if measure.reward:
            reason = f"metrics.{name}.reward needs train.objective: grpo. For any other, write it as a scorer."
            raise document.error(("metrics", name), reason)


def _check_rewards(spec: Spec, document: Document) -> None:
    if "rewards" in spec.space:
        reason = "rewards cannot be searched: trials with other weights would be ranked on other scales."
        raise document.error(("search", "rewards"), reason)
    if not any(spec.train.rewards.values()):
        example = next(iter(spec.metrics), "exact_match")
        raise document.error(
            ("train", "objective"),
            "objective: grpo needs a reward whose weight is not 0. Name one or more metrics under train, such as "
            f"rewards: {{{example}: 1}}",
        )
    for name, weight in spec.train.rewards.items():
        if fault := _reward_fault(name, weight, spec.metrics):
            raise document.error(_REWARDS, f"train.rewards: {fault}")
    for name in spec.metrics:
        if name.startswith("train/"):
            raise document.error(("metrics", name), "names that begin with train/ are those of the training curves.")


def _reward_fault(name: str, weight: float, metrics: dict[str, Measure]) -> str | None:
    """Returns why a metric cannot be a reward, or None if it can."""
    if name not in metrics and name not in METRICS:
        return f"{name} is no metric. {suggest(name, [*metrics, *_ON_ANSWERS])} Or define it under metrics."
    measure = metrics.get(name, Measure()).with_kind(name)
    if measure.kind in METRICS and measure.needs != "answers":
        return f"{name} does not score an answer, so it cannot reward one."
    if measure.direction == "minimize" and weight > 0:
        return f"a lower {name} is better, so a weight of {weight:g} would train for the opposite. Write {-weight:g}."
    return None


def _check_training(spec: Spec, document: Document) -> None:
    has_beta = document.get("train", "beta") or "beta" in spec.space
    if spec.train.method == "full" and has_beta:
        raise document.error(
            ("train", "method"),
            "beta needs the untuned model, which is the same one with its adapter switched off. Set method: lora, or "
            "remove beta.",
        )
    for section in ("train", "search"):
        if document.get(section, "neftune_noise_alpha"):
            reason = "NEFTune's noise would train another model than the one that sampled the answers. Remove it."
            raise document.error((section, "neftune_noise_alpha"), reason)
    if spec.built_in()[1].too_long == "truncate":
        raise document.error(("data", "too_long"), "a truncated prompt is another question. Use drop or error.")


def _check_resources(spec: Spec, document: Document) -> None:
    resources = spec.resources
    if resources.parallelism.is_sharded:
        raise document.error(
            ("resources", "strategy"),
            f"objective: grpo cannot run under {resources.strategy}, whose ranks must all make the same passes. "
            "Use ddp, or layers for a model that is too large for one GPU.",
        )
    if resources.compile is True:
        raise document.error(("resources", "compile"), "objective: grpo has no compiled layers. Set compile: auto.")
    if spec.built_in()[0].quantization == "int8":
        reason = "an int8 layer's output depends on the rest of its batch, and so would each sampled answer. Use nf4."
        raise document.error(("model", "quantization"), reason)
