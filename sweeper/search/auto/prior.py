"""What published sweeps say about the learning rate and the rank. Evidence overrules it."""

import math

from sweeper.protocol.messages import Params
from sweeper.search.trials import Context
from sweeper.spec.objectives import SFT
from sweeper.spec.settings import Spec, Train, alpha_of

WIDTH = 1.5  # in the log of the learning rate: this far from the best, a trial is clearly worse
TYPICAL_EXAMPLES = 10_000


def prior_learning_rate(hidden_size: int) -> float:
    """About 3e-4 suits LoRA on large models; narrow ones want more."""
    return float(f"{3e-4 * (4096 / hidden_size) ** 0.5:.2g}")


def best_learning_rate(train: Train, point: Params, hidden_size: int, examples: int | None) -> float:
    """It grows as the root of the batch, and falls as the root of alpha, and slowly with the run's length."""
    value = vars(train) | point
    seen = (value["max_steps"] or 0) * value["batch_size"] or value["epochs"] * (examples or TYPICAL_EXAMPLES)
    length = seen / TYPICAL_EXAMPLES
    rate: float = prior_learning_rate(hidden_size) * (value["batch_size"] / 16) ** 0.5 * length**-0.2
    rate *= train.task.learning_rate(value["method"]) / SFT.learning_rate("lora")
    if "learning_rate" in point:  # then the spec holds the default that the study began with
        rate *= train.learning_rate / train.task.learning_rate(train.method)
    if value["method"] == "full":
        return rate
    alpha = alpha_of(value["lora_alpha"], value["lora_r"]) * (math.sqrt(value["lora_r"]) if value["use_rslora"] else 1)
    return rate * math.sqrt(32 / alpha)


def _widths_off(spec: Spec, context: Context, point: Params) -> float:
    """How far the learning rate lies above the one that suits the rest of the point. 0 for a script's own names."""
    value, size = vars(spec.train) | point, context.size_of(spec.variant_key(point))
    if "method" in point and "learning_rate" not in point:  # then it is that method's default
        return 0.0
    if size.hidden_size is None or value["optimizer"] == "sgd":
        return 0.0
    best = best_learning_rate(spec.train, point, size.hidden_size, size.examples)
    return math.log(value["learning_rate"] / best) / WIDTH


def learning_rate_misfit(spec: Spec, context: Context, point: Params) -> float:
    """From 0 at the best learning rate, towards 1."""
    return 1 - 1 / (1 + _widths_off(spec, context, point) ** 2 / 2)


def learning_rate_shift(spec: Spec, context: Context, point: Params) -> float:
    """The misfit's slope: adding a multiple of it moves the best learning rate up or down."""
    off = _widths_off(spec, context, point)
    return off / (1 + off**2 / 2) ** 2


def rank_misfit(spec: Spec, context: Context, point: Params) -> float:
    """At its own best learning rate, a higher rank is seldom worse."""
    if context.size_of(spec.variant_key(point)).hidden_size is None:
        return 0.0
    return -math.log(point.get("lora_r", 16) / 16, 16)
