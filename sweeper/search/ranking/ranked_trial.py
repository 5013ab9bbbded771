"""A trial, with the cost that the search gives each of its evaluations."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sweeper.protocol.history import HistoryPoint
from sweeper.spec.limits import Untuned, rank_within
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord

DEAD_STATES = ("diverged", "oom", "failed")


@dataclass(frozen=True)
class Breach:
    """Why an evaluation is ranked behind all that are within the limits."""

    reason: str
    excess: float  # how far past the limits it is, from 0 to 1


@dataclass(frozen=True)
class RankedPoint:
    """What the search ranks one evaluation by."""

    reported: HistoryPoint
    is_scored: bool  # whether it has a finite value of the study's metric
    cost: float  # lower is better
    is_flat: bool = False  # its metric says nothing yet, so its cost follows its loss
    can_win: bool = True  # whether it is within the limits
    breach: Breach | None = None  # set where more training is not expected to bring it within them

    @property
    def progress(self) -> float:
        return self.reported.progress

    @property
    def has_stand_in_cost(self) -> bool:
        """Tells whether its cost is not its score, and so is not one to show."""
        return self.is_flat or self.breach is not None


class RankedTrial:
    """One trial during one decision. It is equal only to itself, and never changes its record's history."""

    def __init__(self, spec: Spec, record: TrialRecord) -> None:
        self.spec = spec
        self.record = record
        self.number = record.number
        self.params = record.params
        self.state = record.state
        self.variant = record.variant
        self.weight = record.weight
        self.progress = record.progress
        self.is_open = record.is_open
        self.has_died = record.state in DEAD_STATES
        self.parked = record.parked
        self.optuna_attrs = record.optuna_attrs

    @functools.cached_property
    def points(self) -> list[RankedPoint]:
        """Returns one point for each evaluation. A decision in a long study often reads those of few trials."""
        objective = self.spec.objective
        points = []
        for reported in self.record.history:
            score = reported.scores.get(objective.metric)
            if score is None:
                points.append(RankedPoint(reported, is_scored=False, cost=math.inf))
            else:
                points.append(RankedPoint(reported, is_scored=True, cost=objective.cost(score)))
        return points

    @functools.cached_property
    def curve(self) -> list[RankedPoint]:
        """Returns the points that have a score."""
        return [point for point in self.points if point.is_scored]

    def with_points(self, points: list[RankedPoint]) -> "RankedTrial":
        """Returns the same trial, ranked by these points."""
        trial = RankedTrial(self.spec, self.record)
        trial.points = points
        return trial

    @property
    def held_cost(self) -> float | None:
        """Returns the cost with which it would complete now, if that is within the limits."""
        points = self.curve
        if self.spec.sweep.select == "last":
            points = points[-1:]
        return min((point.cost for point in points if point.can_win), default=None)

    @property
    def final_cost(self) -> float | None:
        """Returns its standing at its latest evaluation. One that died has none."""
        if self.has_died or not self.curve:
            return None
        return self.standing_at(self.curve[-1].progress)

    @property
    def barring_breach(self) -> Breach | None:
        """Returns its latest breach of the limits, if it has no score to win with and is not on its way to one."""
        if not self.curve or self.held_cost is not None:
            return None
        return self.curve[-1].breach

    @property
    def is_barred(self) -> bool:
        return self.barring_breach is not None

    def standing_at(self, fraction: float) -> float | None:
        """Returns the cost that it would have had, had it ended at its first evaluation at or past `fraction`."""
        standing = None
        for point in self.curve:
            if standing is not None and self.spec.sweep.select == "best":
                standing = min(standing, point.cost)
            else:
                standing = point.cost
            if point.progress >= fraction - 1e-9:
                return standing
        return None

    def standing_as_peer(self, fraction: float) -> float | None:
        """Returns the standing that other trials are compared with. A trial that diverged sets no standard."""
        if self.state == "diverged":
            return None
        return self.standing_at(fraction)

    def counted_scores(self, point: RankedPoint) -> Mapping[str, Any]:
        """Returns all of a point's scores by metric, with its cost in place of the study's metric."""
        if not point.has_stand_in_cost:
            return point.reported.scores
        objective = self.spec.objective
        return {**point.reported.scores, objective.metric: objective.score(point.cost)}

    def selected(self, untuned: Untuned = None) -> RankedPoint | None:
        """Returns the point that stands for the trial: the last, or the best of those within the limits."""
        sweep = self.spec.sweep
        if not self.curve:
            return None
        if sweep.select == "last":
            return self.curve[-1]
        objective = self.spec.objective
        return min(self.curve, key=lambda at: rank_within(objective, sweep.limits, self.counted_scores(at), untuned))

    def describe_latest(self) -> str:
        """Returns what its latest evaluation showed, as the start of a reason for stopping it."""
        point = self.curve[-1]
        if point.breach:
            return f"at {point.progress:.0%} {point.breach.reason}"
        metric = self.spec.sweep.metric
        score = point.reported.scores[metric]
        if point.is_flat:
            loss = point.reported.scores["eval_loss"]
            return f"at {point.progress:.0%} its {metric} was still {score:.4g} with an eval_loss of {loss:.4g}"
        return f"at {point.progress:.0%} its {metric} was {score:.4g}"


def worse_than_any(trials: Sequence[RankedTrial]) -> float:
    """Returns a cost behind all of these trials' final costs, which a sampler is given for a trial without one."""
    costs = [trial.final_cost for trial in trials]
    known = [cost for cost in costs if cost is not None] or [0.0]
    spread = max(known) - min(known)
    return max(known) + (spread or 1)
