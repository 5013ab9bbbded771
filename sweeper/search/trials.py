"""What the search needs to know about a trial."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, cast

from sweeper.protocol.messages import Params, State
from sweeper.spec.budget import Spender
from sweeper.spec.settings import Spec

Warn = Callable[[str], None]
T = TypeVar("T")
DEAD_STATES = ("diverged", "oom", "failed")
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


@dataclass(frozen=True)
class Earlier:
    """A study to learn from."""

    spec: Spec
    trials: Sequence[Past]


@dataclass
class Context:
    """What the search knows beyond the spec and the trials."""

    folder: Path = Path()  # where a user's own sampler or pruner may lie
    hidden_size: int | None = None
    examples: int | None = None  # in the training data
    earlier: Sequence[Earlier] = ()
    parks: bool = False  # whether parking works, and is worth what it costs
    driver: str | None = None
    warn: Warn = warnings.warn
    _last: dict[str, Any] = field(default_factory=dict)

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
    return not spec.search or trial.retry_of is not None or (trial.enqueued and spec.sweep.budget is not None)


def stated(spec: Spec, trial: Past) -> str:
    progress, cost = curve(spec, trial)[-1]
    if (flat := trial.history[-1].get(FLAT)) is not None:
        loss = trial.history[-1]["eval_loss"]
        return f"at {progress:.0%} its {spec.sweep.metric} was still {flat:.4g} with an eval_loss of {loss:.4g}"
    return f"at {progress:.0%} its {spec.sweep.metric} was {spec.objective.score(cost):.4g}"


def curve(spec: Spec, trial: Past) -> list[tuple[float, float]]:
    """Progress and the objective's cost at each evaluation."""
    cost, metric = spec.objective.cost, spec.sweep.metric
    return [(point["progress"], cost(point[metric])) for point in trial.history if point.get(metric) is not None]


def standing_at(spec: Spec, trial: Past, fraction: float) -> float | None:
    """The score that the trial would have had, had it ended at its first evaluation at or past `fraction`."""
    best = None
    for progress, value in curve(spec, trial):
        best = min(best, value) if best is not None and spec.sweep.select == "best" else value
        if progress >= fraction - 1e-9:
            return best
    return None


def selected(spec: Spec, trial: Past) -> Mapping[str, Any] | None:
    """The evaluation that gives the trial its score. The lower loss wins a tie, as it does for the saved weights."""
    scored = [point for point in trial.history if point.get(spec.sweep.metric) is not None]
    if not scored or spec.sweep.select == "last":
        return scored[-1] if scored else None
    return min(scored, key=spec.objective.rank)
