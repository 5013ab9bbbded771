"""What the search needs to know about a trial."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, cast

from sweeper.protocol.history import HistoryPoint
from sweeper.protocol.messages import Params, State
from sweeper.protocol.spans import Span
from sweeper.spec.budget import Spender
from sweeper.spec.limits import Untuned, rank_within
from sweeper.spec.settings import Spec

Warn = Callable[[str], None]
T = TypeVar("T")
DEAD_STATES = ("diverged", "oom", "failed")
PAST = "past a limit"  # in a point that `limits.py` has rewritten, the key of the reason
EXCESS = "excess over the limits"  # and of how far past them it is, from 0 to 1
UNMET = "not within the limits"  # marks a point that cannot win, rewritten or not
FLAT = "flat score"  # in a point that `leaning.py` has rewritten, the key of its true score


class Past(Spender, Protocol):
    number: int
    params: Params
    state: State
    retry_of: int | None
    enqueued: bool
    owner: str | None
    parked: bool
    parked_at: float
    may_redo: float
    optuna_attrs: dict[str, Any]
    variant: str
    selected_at: float | None
    spans: list[Span]
    history: list[HistoryPoint]


@dataclass(frozen=True)
class Earlier:
    """A study to learn from."""

    spec: Spec
    trials: Sequence[Past]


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
    holds: Collection[str] = ()  # those that the free slot's worker can run without loading
    untuned: Mapping[str, Untuned] = field(default_factory=dict)  # each variant's scores
    _last: dict[str, Any] = field(default_factory=dict)

    def size_of(self, variant: str) -> Size:
        return self.sizes.get(variant, Size())

    def can_run(self, variant: str) -> bool:
        """Tells whether this driver can run that variant's trials. A script needs no setting up, so it always can."""
        return not self.sizes or variant in self.sizes

    def remembered(self, name: str, inputs: object, compute: Callable[[], T]) -> T:
        """Stopping one trial and starting the next share most of their work."""
        if name not in self._last or self._last[name][0] != inputs:
            self._last[name] = inputs, compute()
        return cast(T, self._last[name][1])


@dataclass(frozen=True)
class Stop:
    """One that is `complete` can still win, with its best evaluation. One that is `paused` is parked."""

    state: Literal["pruned", "complete", "paused"]
    reason: str


def is_wanted(spec: Spec, trial: Past) -> bool:
    """It was asked for, to see its end. An enqueued trial may have come when the budget was already spent."""
    if spec.sweep.first_is_reference and spec.sweep.start_from[0].items() <= trial.params.items():
        return True
    return not spec.search or trial.retry_of is not None or (trial.enqueued and spec.sweep.budget is not None)


def stated(spec: Spec, trial: Past) -> str:
    progress, cost = curve(spec, trial)[-1]
    scores = trial.history[-1].scores
    if past := scores.get(PAST):
        return f"at {progress:.0%} {past}"
    if (flat := scores.get(FLAT)) is not None:
        loss = scores["eval_loss"]
        return f"at {progress:.0%} its {spec.sweep.metric} was still {flat:.4g} with an eval_loss of {loss:.4g}"
    return f"at {progress:.0%} its {spec.sweep.metric} was {spec.objective.score(cost):.4g}"


def scored_points(spec: Spec, trial: Past) -> list[HistoryPoint]:
    """Returns the evaluations that have a finite value of the study's metric."""
    metric = spec.sweep.metric
    return [point for point in trial.history if point.scores.get(metric) is not None]


def curve(spec: Spec, trial: Past) -> list[tuple[float, float]]:
    """Progress and the objective's cost at each evaluation."""
    cost, metric = spec.objective.cost, spec.sweep.metric
    return [(point.progress, cost(point.scores[metric])) for point in scored_points(spec, trial)]


def held_cost(spec: Spec, trial: Past) -> float | None:
    """The cost with which a trial would complete now, if that is within the limits as `limits.py` has marked them."""
    points = scored_points(spec, trial)
    if spec.sweep.select == "last":
        points = points[-1:]
    within = [point.scores[spec.sweep.metric] for point in points if UNMET not in point.scores]
    return min(map(spec.objective.cost, within), default=None)


def standing_at(spec: Spec, trial: Past, fraction: float) -> float | None:
    """The score that the trial would have had, had it ended at its first evaluation at or past `fraction`."""
    best = None
    for progress, value in curve(spec, trial):
        best = min(best, value) if best is not None and spec.sweep.select == "best" else value
        if progress >= fraction - 1e-9:
            return best
    return None


def selected(spec: Spec, trial: Past, untuned: Untuned = None) -> HistoryPoint | None:
    """The evaluation that gives the trial its score: the last, or the best of those that are within the limits."""
    scored = scored_points(spec, trial)
    if not scored or spec.sweep.select == "last":
        return scored[-1] if scored else None
    return min(scored, key=lambda point: rank_within(spec.objective, spec.sweep.limits, point.scores, untuned))
