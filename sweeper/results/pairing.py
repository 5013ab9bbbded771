"""Lines up models' stored results example by example, for the bootstrap in `statistics.py`."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Sequence, Sized
from typing import TYPE_CHECKING, Any

from sweeper.protocol.examples import Examples
from sweeper.results import bounds
from sweeper.spec.metrics import LOSS_METRICS, Objective
from sweeper.spec.settings import Spec
from sweeper.store.answers import examples_of
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.studies import StudyReader

if TYPE_CHECKING:  # NumPy loads on first use, since commands that compare nothing import this module too
    import numpy as np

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
        if self.trial is None:
            return self.reader.untuned(self.variant)
        return examples_of(self.reader, self.trial)


def untuned_score(study: StudyRecord, trial: TrialRecord, metric: str) -> float | None:
    """Returns what the trial's untuned model scored, if that was measured."""
    baseline = study.variant(trial.variant).baseline or {}
    return baseline.get(metric)


def groups_of(reader: StudyReader, variant: str, metric: str) -> list[int]:
    """Returns, for each example that the metric is measured on, a number that it shares with those of its prompt."""
    measure = reader.study.spec.measures.get(metric)
    if measure is None or measure.needs == "outputs":
        return reader.eval_set(variant).groups
    untuned = reader.untuned(variant)
    if measure.needs == "data":
        return untuned.groups.get(metric, [])
    answered = len(untuned.rows(metric) or ())
    return [question.group for question in reader.questions(variant)[:answered]]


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
    objective: Objective, spec: Spec, results: Sequence[Examples], targets: Sequence[list[int]], groups: list[int]
) -> "Comparison | None":
    """Does as `resampled`, from each model's results and the counts of targets that its losses are summed over."""
    if len(set(groups)) < FEWEST_PROMPTS:
        return None
    if objective.metric in LOSS_METRICS:
        return _paired_losses([examples.losses for examples in results], targets, groups)
    return _paired_scores(objective, spec, [examples.rows(objective.metric) for examples in results], groups)


def _paired_losses(
    losses: Sequence[list[float]], targets: Sequence[list[int]], groups: list[int]
) -> "Comparison | None":
    if not _line_up([*losses, *targets], groups):
        return None
    import numpy as np

    from sweeper.metrics.scoring import total_of
    from sweeper.results.statistics import compare, compare_scores

    summed = np.array(losses)
    counts = np.array(targets)
    has_targets = counts.min(0) > 0  # a row of `grpo` may have no reference
    summed = summed[:, has_targets]
    counts = counts[:, has_targets]
    groups = list(itertools.compress(groups, has_targets.tolist()))
    if len(set(groups)) < FEWEST_PROMPTS:
        return None
    if (counts == counts[0]).all():
        return compare(losses=summed[1:], untuned=summed[0], targets=counts[0], groups=_numbered(groups))
    rows = np.stack([summed, counts], -1)
    return compare_scores(rows, _numbered(groups), total=total_of("eval_loss"), sign=-1)


def _paired_scores(
    objective: Objective, spec: Spec, rows: list[list[Any] | None], groups: list[int]
) -> "Comparison | None":
    if not _line_up(rows, groups):
        return None
    import numpy as np

    from sweeper.metrics.scoring import tallied, total_of
    from sweeper.results.statistics import compare_scores

    kind = spec.measures[objective.metric].kind
    tallies = np.array(tallied(kind, rows), float)
    if tallies.ndim == 2:  # a reward function may have passed over an answer, which then pairs with none
        is_scored = ~np.isnan(tallies).any(0)
        tallies = tallies[:, is_scored]
        groups = list(itertools.compress(groups, is_scored))
        if len(set(groups)) < FEWEST_PROMPTS:
            return None
    comparison = compare_scores(tallies, _numbered(groups), total=total_of(kind), sign=-objective.cost(1))
    possible = bounds.of_built_in(spec, objective.metric).of_a_gain
    return dataclasses.replace(comparison, gain_interval=possible.clipped(comparison.gain_interval))


def _line_up(rows: Sequence[Sized | None], groups: list[int]) -> bool:
    """Tells whether each row has one entry for each example. It has not where a template has split a chat."""
    return all(row is not None and len(row) == len(groups) for row in rows)


def _numbered(groups: list[int]) -> "np.ndarray":
    """Returns the same groups, numbered from 0."""
    import numpy as np

    return np.unique(np.array(groups, np.uint64), return_inverse=True)[1]


def in_its_unit(interval: Sequence[float], metric: str, untuned: float | None) -> list[float]:
    """Returns a resampled interval in the metric's own unit.

    A gain in perplexity is resampled as one in the loss. It leads to no perplexity below 1, or beyond any number.
    """
    if metric != "perplexity" or not untuned:
        return list(interval)
    loss = math.log(untuned)
    possible = bounds.Bounds(loss - _LARGEST_LOSS, loss)
    return [untuned - math.exp(loss - gain) for gain in possible.clipped(interval)]
