"""Compares the models row by row, by each metric that means the same for both."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from sweeper.evaluating.rows import TargetRows
from sweeper.metrics.scoring import scores_from
from sweeper.protocol.examples import Examples, Scored
from sweeper.results import pairing
from sweeper.results.alternatives import direction_in
from sweeper.spec.metrics import LOSS_METRICS, Objective
from sweeper.spec.settings import Spec

_SAME_BYTES = 0.01  # A text that is split is decoded to count them, which is not exact.


@dataclass(frozen=True)
class Result:
    """Holds what one model gave for each row."""

    rows: TargetRows
    spec: Spec  # with the metrics of all targets
    examples: Examples

    @functools.cached_property
    def scores(self) -> dict[str, float | None]:
        scores = scores_from(self.examples, self.rows.targets(), self.spec.measures, self.spec.train.task.has_head)
        return Scored(scores, self.examples).finite_scores()


@dataclass(frozen=True)
class Gain:
    gain: float  # above 0 is better
    interval: list[float] | None

    def to_json(self) -> dict[str, Any]:
        return {"gain": self.gain, "interval": self.interval}


def gains(before: Result, after: Result) -> dict[str, Gain]:
    """Returns, by metric, the gain of one model over another. `before` is of the first target."""
    groups = [question.group for question in before.rows.questions]
    targets = [before.rows.targets(), after.rows.targets()]
    by_metric = {}
    for metric, new in after.scores.items():
        old = before.scores.get(metric)
        if old is None or new is None or not means_the_same(metric, before, after):
            continue
        objective = Objective(metric, direction_in(before.spec, metric) or "maximize")
        comparison = pairing.paired(objective, before.spec, [before.examples, after.examples], targets, groups)
        interval = pairing.in_its_unit(comparison.gain_interval, metric, old) if comparison else None
        by_metric[metric] = Gain(objective.cost(old - new), interval)
    return by_metric


def means_the_same(metric: str, first: Result, other: Result) -> bool:
    task = first.spec.train.task
    if metric in first.spec.measures_of("answers"):
        return _references(first) == _references(other)
    if task.has_head:  # a loss over other classes is on another scale
        return metric not in LOSS_METRICS or _labels(first) == _labels(other)
    if metric in LOSS_METRICS:
        return _target_tokens(first) == _target_tokens(other)
    if metric == "bits_per_byte":
        return math.isclose(_bytes(first), _bytes(other), rel_tol=_SAME_BYTES)
    return _untuned_model(first) == _untuned_model(other)  # a preference is a change from that


def _references(result: Result) -> list[list[str]]:
    return [list(map(str.strip, question.references)) for question in result.rows.questions]


def _labels(result: Result) -> set[str]:
    return set(result.rows.target.training.labels)


def _target_tokens(result: Result) -> list[bytes]:
    split = result.rows.tokens.split("eval")
    examples = (split[example] for example in range(len(split)))
    return [example.ids[example.mask].tobytes() for example in examples]


def _bytes(result: Result) -> float:
    return sum(size for _, size in result.examples.counts.get("bits_per_byte", []))


def _untuned_model(result: Result) -> object:
    target = result.rows.target
    return target.base.commit, target.training.adapter
