"""What an Optuna sampler is told of the trials so far. One that is not told of a trial keeps coming back to its point.

All pass over failed trials, and all but TPE over pruned ones. So TPE is told that they were pruned, and the others that
they were complete: with the score that they had, or if they died, with one worse than any.
"""

from collections.abc import Sequence

import optuna
from optuna.trial import FrozenTrial, TrialState

from sweeper.search import optuna_view
from sweeper.search.pruning import steps_of
from sweeper.search.ranking import RankedTrial, other_costs, worse_than_any
from sweeper.search.samplers import Choice
from sweeper.spec.metrics import Objective
from sweeper.spec.settings import Spec

BEST_SHOWN = 25


def history_for(choice: Choice, spec: Spec, trials: Sequence[RankedTrial]) -> list[FrozenTrial]:
    """Returns the trials as that sampler is told of them."""
    trials = _best_and_latest(trials, choice.shown)
    history = []
    for trial, values in zip(trials, _values(choice, spec, trials), strict=True):
        state = _state(choice, spec, trial)
        steps = _steps(choice, spec, trial)
        if state == TrialState.COMPLETE:
            shown = optuna_view.frozen(trial, choice.coding, state, values=values, steps=steps)
        else:
            shown = optuna_view.frozen(trial, choice.coding, state, steps=steps)
        if spec.sweep.limits:  # a sampler ranks a trial whose constraint is above 0 behind all others, pruned ones too
            breach = trial.barring_breach
            shown.set_constraint("limits", breach.excess if breach else 0.0)
        history.append(shown)
    return history


def _best_and_latest(trials: Sequence[RankedTrial], most: float) -> Sequence[RankedTrial]:
    if len(trials) <= most:
        return trials
    latest = int(most) - BEST_SHOWN
    earlier = [trial for trial in trials[:-latest] if trial.state == "complete"]
    earlier.sort(key=lambda trial: trial.final_cost or 0)
    return [*earlier[:BEST_SHOWN], *trials[-latest:]]


def _state(choice: Choice, spec: Spec, trial: RankedTrial) -> TrialState:
    if choice.coding.encode(trial.params) is None:
        return TrialState.FAIL
    if trial.is_open and not trial.parked:
        return TrialState.RUNNING
    learns_from_pruned = isinstance(choice.sampler, optuna.samplers.TPESampler) and len(spec.objectives) == 1
    if trial.state != "complete" and learns_from_pruned:
        return TrialState.PRUNED
    return TrialState.COMPLETE


def _values(choice: Choice, spec: Spec, trials: Sequence[RankedTrial]) -> list[list[float]]:
    """Returns for each trial its value by every objective."""
    worst = worse_than_any(trials)
    values = []
    for trial in trials:
        cost = trial.final_cost
        if cost is None:
            cost = worst
        values.append([_told(choice, spec.objective, cost)])
    for objective in spec.objectives[1:]:
        for trial_values, cost in zip(values, other_costs(objective, trials), strict=True):
            trial_values.append(_told(choice, objective, cost))
    return values


def _steps(choice: Choice, spec: Spec, trial: RankedTrial) -> dict[int, float]:
    """Returns the trial's intermediate values. Optuna has none for several objectives."""
    if trial.has_died or len(spec.objectives) > 1:
        return {}
    return {step: _told(choice, spec.objective, cost) for step, cost in steps_of(spec, trial).items()}


def _told(choice: Choice, objective: Objective, cost: float) -> float:
    """Returns a cost as the sampler takes it. A class that the user named gets scores."""
    if choice.coding.as_written:
        return objective.score(cost)
    return float(cost)
