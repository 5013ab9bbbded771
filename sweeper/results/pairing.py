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


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A trial's model, or a variant's untuned one, with the reader of its study."""

    reader: StudyReader
    variant: str
    trial: TrialRecord | None = None

    @classmethod
    def of(cls, reader: StudyReader, trial: TrialRecord) -> "StoredModel":
        return cls(reader, trial.variant, trial)

    def examples(self) -> Examples:
        return examples_of(self.reader, self.trial) if self.trial else self.reader.untuned(self.variant)


def groups_of(reader: StudyReader, variant: str, metric: str) -> list[int]:
    """Returns, for each example that the metric is measured on, a number that it shares with those of its prompt."""
    measure = reader.study.spec.measures.get(metric)
    if measure is None or measure.needs == "outputs":
        return reader.eval_set(variant).groups
    untuned = reader.untuned(variant)
    if measure.needs == "data":
        return untuned.groups.get(metric, [])
    return [question.group for question in reader.questions(variant)[: len(untuned.rows(metric) or ())]]


def resampled(objective: Objective, spec: Spec, models: Sequence[StoredModel]) -> "Comparison | None":
    """Returns the second model's gain over the first, and its ties with the rest. None if they cannot be lined up."""
    groups = groups_of(models[1].reader, models[1].variant, objective.metric)
    if len(set(groups)) < FEWEST_PROMPTS:
        return None
    distinct = {(model.reader, model.variant) for model in models}
    eval_sets = {(reader, variant): reader.eval_set(variant) for reader, variant in distinct}
    targets = [eval_sets[model.reader, model.variant].targets for model in models]
    return paired(objective, spec, [model.examples() for model in models], targets, groups)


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
