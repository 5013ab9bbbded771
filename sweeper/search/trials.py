"""What the search is told of the trials and of their study, and what it answers."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar, cast

from sweeper.protocol.history import HistoryPoint
from sweeper.spec.limits import Untuned, rank_within
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord

Warn = Callable[[str], None]
T = TypeVar("T")


@dataclass(frozen=True)
class Earlier:
    """A study to learn from."""

    spec: Spec
    trials: Sequence[TrialRecord]


@dataclass(frozen=True)
class Size:
    """How large a variant's model and data are. Nothing is known of a script's."""

    hidden_size: int | None = None
    examples: int | None = None  # in the training data
    weight: float = 1.0  # of a full trial, in the budget


@dataclass
class Context:
    """What the search knows beyond the spec and the trials."""

    folder: Path = Path()  # where a user's own sampler or pruner may lie
    earlier: Sequence[Earlier] = ()
    parks: bool = False  # whether parking works, and is worth what it costs
    driver: str | None = None
    warn: Warn = warnings.warn
    sizes: Mapping[str, Size] = field(default_factory=dict)  # by key, the variants that were set up; none for a script
    faults: Collection[str] = ()  # the variants that get no new trials
    loaded: Collection[str] = ()  # those that the free slot's worker can run without loading
    untuned: Mapping[str, Untuned] = field(default_factory=dict)  # each variant's scores
    _cache: dict[str, tuple[object, object]] = field(default_factory=dict)  # by name, the last inputs and their result

    def size_of(self, variant: str) -> Size:
        return self.sizes.get(variant, Size())

    def can_run(self, variant: str) -> bool:
        """Tells whether this driver can run that variant's trials. A script needs no setting up, so it always can."""
        return not self.sizes or variant in self.sizes

    def cached(self, name: str, inputs: object, compute: Callable[[], T]) -> T:
        """Returns what `compute` last gave under this name, or computes it anew if the inputs have changed.

        Stopping one trial and starting the next share most of their work.
        """
        if name not in self._cache or self._cache[name][0] != inputs:
            self._cache[name] = (inputs, compute())
        return cast(T, self._cache[name][1])


@dataclass(frozen=True)
class Stop:
    """An order to end a trial. A `complete` one can still win, with its best evaluation. A `paused` one is parked."""

    state: Literal["pruned", "complete", "paused"]
    reason: str


def scored_points(spec: Spec, trial: TrialRecord) -> list[HistoryPoint]:
    """Returns the evaluations that have a finite value of the study's metric."""
    metric = spec.sweep.metric
    return [point for point in trial.history if point.scores.get(metric) is not None]


def curve(spec: Spec, trial: TrialRecord) -> list[tuple[float, float]]:
    """Returns the progress and the objective's cost at each evaluation, as they were reported."""
    objective = spec.objective
    return [(point.progress, objective.cost(point.scores[objective.metric])) for point in scored_points(spec, trial)]


def selected(spec: Spec, trial: TrialRecord, untuned: Untuned = None) -> HistoryPoint | None:
    """Returns the evaluation that gives the trial its score: the last, or the best of those within the limits."""
    scored = scored_points(spec, trial)
    if not scored:
        return None
    if spec.sweep.select == "last":
        return scored[-1]
    return min(scored, key=lambda point: rank_within(spec.objective, spec.sweep.limits, point.scores, untuned))
