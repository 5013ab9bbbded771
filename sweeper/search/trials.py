"""What the search needs to know about a trial."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from sweeper.protocol.messages import Params, State
from sweeper.spec.settings import Spec

Warn = Callable[[str], None]


class Past(Protocol):
    number: int
    params: Params
    state: State
    retry_of: int | None
    history: list[dict[str, Any]]


@dataclass(frozen=True)
class Stop:
    """A trial should end now. One that is `complete` can still win, with its best evaluation."""

    state: Literal["pruned", "complete"]
    reason: str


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
    """The evaluation that gives the trial its score. The earlier wins a tie, as it does for the saved weights."""
    scored = [point for point in trial.history if point.get(spec.sweep.metric) is not None]
    if not scored or spec.sweep.select == "last":
        return scored[-1] if scored else None
    return min(scored, key=lambda point: spec.objective.cost(point[spec.sweep.metric]))
