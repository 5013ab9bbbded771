"""What is known before a study has scores of its own: published sweeps, and the studies that it learns from.

Evidence overrules both.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sweeper.protocol.messages import Params
from sweeper.search.auto import coordinates, curves
from sweeper.search.auto.gp import Forecast, Prior
from sweeper.search.ranking import as_reported
from sweeper.search.rungs import rungs_of
from sweeper.search.trials import Context, Earlier
from sweeper.spec.objectives import SFT
from sweeper.spec.settings import Spec, Train, alpha_of
from sweeper.spec.space import contains

WIDTH = 1.5  # in the log of the learning rate: this far from the best, a trial is clearly worse
TYPICAL_EXAMPLES = 10_000


def priors_for(spec: Spec, context: Context) -> list[Prior]:
    def at_every_rung(score: Callable[[Spec, Context, Params], float]) -> Callable[[Sequence[Params]], np.ndarray]:
        return lambda points: np.array([score(spec, context, point) for point in points])[:, None]

    priors = [
        Prior(at_every_rung(_learning_rate_penalty), weight=0.6, deviation=1.5),
        Prior(at_every_rung(_learning_rate_shift), weight=0.0, deviation=3.0),
        Prior(at_every_rung(_rank_penalty), weight=0.2, deviation=0.01),
    ]
    for earlier in context.earlier:
        priors.append(Prior(_forecast_of(earlier, rungs_of(spec)), weight=0.8 / len(context.earlier), deviation=0.4))
    return priors


def prior_learning_rate(hidden_size: int) -> float:
    """Returns LoRA's usual learning rate at that width: 3e-4 suits large models; narrow ones want more."""
    return float(f"{3e-4 * (4096 / hidden_size) ** 0.5:.2g}")


def best_learning_rate(train: Train, point: Params, hidden_size: int, examples: int | None) -> float:
    """Returns the learning rate that suits the rest of the point.

    It grows as the root of the batch, and falls as the root of alpha, and slowly with the run's length.
    """
    settings = vars(train) | point
    if settings["max_steps"]:
        seen = settings["max_steps"] * settings["batch_size"]
    else:
        seen = settings["epochs"] * (examples or TYPICAL_EXAMPLES)
    length = seen / TYPICAL_EXAMPLES
    rate: float = prior_learning_rate(hidden_size) * (settings["batch_size"] / 16) ** 0.5 * length**-0.2
    rate *= train.task.learning_rate(settings["method"]) / SFT.learning_rate("lora")
    if "learning_rate" in point:  # then the spec holds the default that the study began with
        rate *= train.learning_rate / train.task.learning_rate(train.method)
    if settings["method"] == "full":
        return rate
    alpha = alpha_of(settings["lora_alpha"], settings["lora_r"])
    if settings["use_rslora"]:
        alpha *= math.sqrt(settings["lora_r"])
    return rate * math.sqrt(32 / alpha)


def _widths_off(spec: Spec, context: Context, point: Params) -> float:
    """Returns how far the learning rate lies above the best one, or 0 where the names are a script's own."""
    settings = vars(spec.train) | point
    size = context.size_of(spec.variant_key(point))
    if "method" in point and "learning_rate" not in point:  # then it is that method's default
        return 0.0
    if size.hidden_size is None or settings["optimizer"] == "sgd":
        return 0.0
    best = best_learning_rate(spec.train, point, size.hidden_size, size.examples)
    return math.log(settings["learning_rate"] / best) / WIDTH


def _learning_rate_penalty(spec: Spec, context: Context, point: Params) -> float:
    """Returns 0 at the best learning rate, and up to 1 far from it."""
    return 1 - 1 / (1 + _widths_off(spec, context, point) ** 2 / 2)


def _learning_rate_shift(spec: Spec, context: Context, point: Params) -> float:
    """Returns the penalty's slope. Adding a multiple of it moves the best learning rate up or down."""
    off = _widths_off(spec, context, point)
    return off / (1 + off**2 / 2) ** 2


def _rank_penalty(spec: Spec, context: Context, point: Params) -> float:
    """Returns less for a higher LoRA rank, which is seldom worse at its own best learning rate."""
    if context.size_of(spec.variant_key(point)).hidden_size is None:
        return 0.0
    return -math.log(point.get("lora_r", 16) / 16, 16)


def _forecast_of(earlier: Earlier, rungs: Sequence[float]) -> Callable[[Sequence[Params]], np.ndarray]:
    """Returns another study's forecast for our points. It is on a standard scale, so only its shape carries over."""
    space = earlier.spec.space
    their_curves = [curves.curve_of(earlier.spec, rungs, trial) for trial in as_reported(earlier.spec, earlier.trials)]
    forecast = Forecast(space, rungs, curves.observations(their_curves, rungs), priors=())
    their_best = min(their_curves, key=lambda curve: curve.best).trial.params

    def as_theirs(point: Params) -> Params:
        """Returns the point in their space. Their best stands in for what we do not search, or they cannot place."""
        theirs = dict(their_best)
        for name, value in point.items():
            if name in space and (coordinates.is_number(value) or contains(space[name], value)):
                theirs[name] = value
        return theirs

    def scores(points: Sequence[Params]) -> np.ndarray:
        means, _ = forecast.predict([as_theirs(point) for point in points])
        return means

    return scores
