"""Lines up models' stored results example by example, for the bootstrap in `statistics.py`."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sweeper.protocol.examples import Examples
from sweeper.results import bounds
from sweeper.spec.metrics import LOSS_METRICS, Objective
from sweeper.spec.settings import Spec
from sweeper.store.answers import examples_of
from sweeper.store.records import TrialRecord
from sweeper.store.studies import StudyReader

if TYPE_CHECKING:
    from sweeper.results.statistics import Comparison

FEWEST_PROMPTS = 10
_LARGEST_LOSS = math.floor(math.log(sys.float_info.max))
Model = tuple[StudyReader, TrialRecord | None]  # a trial, or the reader's untuned model


def groups_of(reader: StudyReader, metric: str) -> list[int]:
    """For each example that the metric is measured on, a number that it shares with those of the same prompt."""
    measure = reader.study.spec.measures.get(metric)
    if measure is None or measure.needs == "outputs":
        return list(reader.untuned_facts().get("groups") or ())
    if measure.needs == "data":
        return reader.untuned().groups.get(metric, [])
    return [question.group for question in reader.questions()[: len(reader.untuned().rows(metric) or ())]]


def resampled(objective: Objective, spec: Spec, models: Sequence[Model]) -> "Comparison | None":
    """The gain of the second model over the first, and its ties with the rest. None if they cannot be lined up."""
    metric, readers = objective.metric, [reader.of(trial.variant) if trial else reader for reader, trial in models]
    groups = groups_of(readers[1], metric)
    if len(set(groups)) < FEWEST_PROMPTS:
        return None
    found = [examples_of(reader, trial) if trial else reader.untuned() for reader, trial in models]
    distinct = {(each.uid, each.study.place): each for each in readers}
    targets = {key: each.untuned_facts().get("targets") or [] for key, each in distinct.items()}
    return paired(objective, spec, found, [targets[each.uid, each.study.place] for each in readers], groups)


def paired(
    objective: Objective, spec: Spec, found: Sequence[Examples], targets: Sequence[list[int]], groups: list[int]
) -> "Comparison | None":
    """As `resampled`, from what each model found and the counts of targets that its losses are summed over."""
    metric = objective.metric
    rows = [each.losses if metric in LOSS_METRICS else each.rows(metric) for each in found]
    is_missing = any(len(each or ()) != len(groups) for each in rows)  # also where a template has split a chat
    if is_missing or len(set(groups)) < FEWEST_PROMPTS:
        return None
    import numpy as np

    from sweeper.metrics.scoring import tallied, total_of
    from sweeper.results.statistics import compare, compare_scores

    numbered = np.unique(np.array(groups, np.uint64), return_inverse=True)[1]
    if metric not in LOSS_METRICS:
        kind = spec.measures[metric].kind
        comparison = compare_scores(np.array(tallied(kind, rows), float), numbered, total_of(kind), -objective.cost(1))
        possible = bounds.of_built_in(spec, metric).of_a_gain
        return dataclasses.replace(comparison, gain_interval=possible.clipped(comparison.gain_interval))
    if any(len(each) != len(groups) for each in targets):
        return None
    losses = np.array(rows)
    counts = np.array(targets)
    if (counts == counts[0]).all():
        return compare(losses[1:], losses[0], counts[0], numbered)
    return compare_scores(np.stack([losses, counts], -1), numbered, total_of("eval_loss"), -1)


def in_its_unit(interval: Sequence[float], metric: str, untuned: float | None) -> list[float]:
    """A gain in perplexity is resampled as one in the loss. It leads to no perplexity below 1, or beyond any number."""
    if metric != "perplexity" or not untuned:
        return list(interval)
    loss = math.log(untuned)
    possible = bounds.Bounds(loss - _LARGEST_LOSS, loss)
    return [untuned - math.exp(loss - gain) for gain in possible.clipped(interval)]
