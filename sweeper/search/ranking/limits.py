"""What limits mean for a search that goes by one cost."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sweeper.search.ranking.ranked_trial import Breach, RankedPoint, RankedTrial
from sweeper.search.trials import Context
from sweeper.spec.limits import Untuned, breach, excesses, measurable
from sweeper.spec.settings import Spec

CLOSER = 0.9  # an excess that has fallen to this share is on its way to the limit

Course = Sequence[float]  # one trial's excesses over one limit through time, from the untuned model's on


def rank_by_limits(spec: Spec, trials: list[RankedTrial], context: Context) -> list[RankedTrial]:
    """Returns the trials, in which no point that is past a limit can win.

    Unless more training may yet bring it within the limits, it is also ranked behind all others: the more so the
    further past them it is, which shows the search the way back.
    """
    if not spec.sweep.limits or not any(trial.curve for trial in trials):
        return trials
    ranker = _Ranker(spec, trials, context)
    return [trial.with_points(ranker.points_of(trial)) for trial in trials]


class _Ranker:
    """Knows what all trials together have shown of each limit."""

    def __init__(self, spec: Spec, trials: Sequence[RankedTrial], context: Context) -> None:
        self.limits = spec.sweep.limits
        self.context = context
        costs = [point.cost for trial in trials for point in trial.curve]
        self.worst_cost = max(costs)
        self.cost_spread = (max(costs) - min(costs)) or 1.0
        self.courses = {trial: self.courses_of(trial) for trial in trials}
        self.largest_excess: dict[str, float] = {}
        self.reachable: set[str] = set()  # the limits that training is not known to leave out of reach
        for name in self.limits:
            courses = [by_name[name] for by_name in self.courses.values()]
            self.largest_excess[name] = max((max(course) for course in courses if course), default=0.0)
            if _may_be_reachable(courses) or _has_shown_nothing(name, trials, context):
                self.reachable.add(name)

    def untuned(self, trial: RankedTrial) -> Untuned:
        return self.context.untuned.get(trial.variant)

    def courses_of(self, trial: RankedTrial) -> dict[str, list[float]]:
        """Returns the trial's course for each limited metric."""
        untuned = self.untuned(trial)
        courses: dict[str, list[float]] = {name: [] for name in self.limits}
        for scores in [untuned or {}, *map(trial.counted_scores, trial.points)]:
            for name, excess in excesses(self.limits, scores, untuned).items():
                if excess is not None:
                    courses[name].append(excess)
        return courses

    def points_of(self, trial: RankedTrial) -> list[RankedPoint]:
        """Returns the trial's points, ranked. A complete trial that ended past a limit is past it throughout."""
        if trial.state == "complete":
            final = self.final_point(trial)
            final_breach = self.breach_at(trial, final) if final else None
            if final_breach:
                return [self.demoted(point, final_breach) for point in trial.points]
        return [self.ranked(trial, point) for point in trial.points]

    def final_point(self, trial: RankedTrial) -> RankedPoint | None:
        """Returns the point that a complete trial's weights had, whatever the limits have since become."""
        selected_at = trial.record.selected_at
        best = trial.selected(self.untuned(trial))
        if best and best.progress == selected_at:
            return best
        return next((point for point in trial.points if point.progress == selected_at), best)

    def ranked(self, trial: RankedTrial, point: RankedPoint) -> RankedPoint:
        point_breach = self.breach_at(trial, point)
        if point_breach is None:
            return point
        exceeded = [name for name, excess in self.excesses_at(trial, point).items() if (excess or 0) > 0]
        if all(self.may_reach(name, self.courses[trial][name]) for name in exceeded):
            return replace(point, can_win=False)
        return self.demoted(point, point_breach)

    def excesses_at(self, trial: RankedTrial, point: RankedPoint) -> dict[str, float | None]:
        untuned = self.untuned(trial)
        return excesses(measurable(self.limits, untuned), trial.counted_scores(point), untuned)

    def breach_at(self, trial: RankedTrial, point: RankedPoint) -> Breach | None:
        """Returns why and how far the point is past the limits, if it is."""
        untuned = self.untuned(trial)
        limits = measurable(self.limits, untuned)
        reason = breach(limits, trial.counted_scores(point), untuned)
        if reason is None:
            return None
        shares = []
        for name, excess in self.excesses_at(trial, point).items():
            if excess is None:
                shares.append(1.0)
            elif excess > 0:
                shares.append(excess / self.largest_excess[name])
        return Breach(reason, excess=sum(shares) / len(limits))

    def may_reach(self, name: str, course: Course) -> bool:
        """Tells whether a trial may yet keep a limit. A score that training worsens seldom comes back."""
        return _came_closer(course) or (name in self.reachable and course[-1] <= course[0])

    def demoted(self, point: RankedPoint, why: Breach) -> RankedPoint:
        """Returns the point, ranked behind all that are within the limits."""
        if not point.is_scored:
            return point
        cost = self.worst_cost + self.cost_spread * (0.5 + why.excess)
        return replace(point, cost=cost, can_win=False, breach=why)


def _may_be_reachable(courses: Sequence[Course]) -> bool:
    """Tells whether it is too early to say how training moves a metric, or some trial has come closer to its limit."""
    is_too_early = all(len(course) < 2 for course in courses)
    return is_too_early or any(map(_came_closer, courses))


def _has_shown_nothing(name: str, trials: Sequence[RankedTrial], context: Context) -> bool:
    """Tells whether a metric has been 0 so far, as an accuracy is at first, or the same for every model."""
    histories: list[list[Mapping[str, Any]]] = [list(map(trial.counted_scores, trial.points)) for trial in trials]
    histories += [[scores] for scores in context.untuned.values() if scores]
    seen = set()
    models = 0
    for history in histories:
        values = {scores[name] for scores in history if scores.get(name) is not None}
        if values:
            seen |= values
            models += 1
    return seen == {0} or (len(seen) == 1 and models > 1)


def _came_closer(course: Course) -> bool:
    first_past = next((excess for excess in course if excess > 0), None)
    return first_past is not None and course[-1] <= CLOSER * first_past
