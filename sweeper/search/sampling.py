"""The next point to try: never one that was tried before. Every sampler is asked along this one path."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sweeper.protocol.messages import OPEN_STATES, Params
from sweeper.search import compat, optuna_view, samplers
from sweeper.search.pruning import steps_of
from sweeper.search.trials import DEAD_STATES, Context, Past, curve, standing_at
from sweeper.spec import classes
from sweeper.spec.settings import Spec
from sweeper.spec.space import Range, space_size

BEST_SHOWN = 25


@dataclass(frozen=True)
class Proposal:
    params: Params
    optuna_attrs: dict[str, Any] = field(default_factory=dict)  # what the sampler noted, for the trial to keep


def propose(spec: Spec, trials: Sequence[Past], context: Context) -> Proposal | None:
    """None once a finite space is used up."""
    for point in spec.sweep.start_from:
        fixed = _exact(spec, point)
        if not any(fixed.items() <= trial.params.items() for trial in trials):
            return complete(spec, trials, fixed, context)
    return _first_new(spec, trials, {}, context)


def complete(spec: Spec, trials: Sequence[Past], given: Params, context: Context) -> Proposal:
    """`given`, with the names that it leaves out sampled."""
    fixed = _exact(spec, given)
    return _first_new(spec, trials, fixed, context) or next(_candidates(spec, trials, fixed, context))


def _exact(spec: Spec, point: Params) -> Params:
    """Each value as the space itself writes it: 16, not 16.0."""
    dimensions = ((name, spec.search[name], value) for name, value in point.items())
    return {
        name: dimension.snap(value) if isinstance(dimension, Range) else dimension[dimension.index(value)]
        for name, dimension, value in dimensions
    }


def _first_new(spec: Spec, trials: Sequence[Past], fixed: Params, context: Context) -> Proposal | None:
    tried = {repr([trial.params[name] for name in spec.search]) for trial in trials}
    candidates = _candidates(spec, trials, fixed, context)
    return next((each for each in candidates if repr(list(each.params.values())) not in tried), None)


def _candidates(spec: Spec, trials: Sequence[Past], fixed: Params, context: Context) -> Iterator[Proposal]:
    """The sampler's, then ever plainer ones: no history may make a study unrunnable."""
    free, sampler = {name: span for name, span in spec.search.items() if name not in fixed}, spec.sweep.sampler
    if free:
        try:
            yield from _asked(sampler, spec, trials, fixed, context)
        except Exception as error:
            context.warn(f"The sampler {classes.name_of(sampler)} failed, so a point is drawn at random: {error!r}")
        if sampler not in ("grid", "random"):
            yield from _asked("random", spec, trials, fixed, context)
    if space_size(free) < math.inf:
        yield from _asked("grid", spec, trials, fixed, context)


def _asked(name: Any, spec: Spec, trials: Sequence[Past], fixed: Params, context: Context) -> Iterator[Proposal]:
    with warnings.catch_warnings(action="ignore"):  # that a sampler is experimental
        choice = samplers.choose(name, spec, trials, fixed, context)
    coding, distributions = choice.coding, choice.coding.distributions()
    study = optuna_view.throwaway_study(spec, sampler=choice.sampler, directed=coding.as_written)
    notes: dict[str, Any] = {}
    if choice.shown:
        notes = {key: value for trial in trials for key, value in trial.optuna_attrs.get("study", {}).items()}
        compat.restore_study_notes(study, notes)
        study.add_trials(_history(spec, _shown(spec, trials, choice.shown), choice))
    for _ in itertools.takewhile(lambda count: count < min(choice.tries, space_size(coding.space)), itertools.count()):
        try:
            with warnings.catch_warnings(action="ignore"):
                asked = study.ask(distributions)
        except StopIteration:  # a list of points is used up
            return
        noted = study.get_trials(deepcopy=False)[asked.number].system_attrs
        changed = {key: value for key, value in compat.study_notes(study).items() if notes.get(key) != value}
        point, attrs = coding.decode(asked.params) | fixed, {"trial": noted, "study": changed}
        yield Proposal({key: point[key] for key in spec.search}, {key: each for key, each in attrs.items() if each})


def _shown(spec: Spec, trials: Sequence[Past], most: float) -> Sequence[Past]:
    if len(trials) <= most:
        return trials
    latest = int(most) - BEST_SHOWN
    earlier = sorted(
        (trial for trial in trials[:-latest] if trial.state == "complete"), key=lambda t: _cost(spec, t) or 0
    )
    return [*earlier[:BEST_SHOWN], *trials[-latest:]]


def _cost(spec: Spec, trial: Past) -> float | None:
    points = curve(spec, trial) if trial.state not in DEAD_STATES else None
    return standing_at(spec, trial, points[-1][0]) if points else None


def _history(spec: Spec, trials: Sequence[Past], choice: samplers.Choice) -> Iterator[FrozenTrial]:
    """A sampler that is not told of a trial keeps coming back to its point.

    All pass over failed trials, and all but TPE over pruned ones. So TPE is told that they were pruned, and the others
    that they were complete: with the score that they had, or if they died, with one worse than any.
    """
    coding, distributions = choice.coding, choice.coding.distributions()
    told = spec.objective.score if coding.as_written else float
    costs = [_cost(spec, trial) for trial in trials]
    known = [cost for cost in costs if cost is not None] or [0.0]
    worst = max(known) + (max(known) - min(known) or 1)
    for trial, cost in zip(trials, costs, strict=True):
        params = coding.encode(trial.params)
        steps = {step: told(value) for step, value in steps_of(spec, trial).items()} if cost is not None else {}
        if params is None:
            state, value = TrialState.FAIL, None
        elif trial.state in OPEN_STATES and not trial.parked:
            state, value = TrialState.RUNNING, None
        elif trial.state != "complete" and isinstance(choice.sampler, optuna.samplers.TPESampler):
            state, value = TrialState.PRUNED, None
        else:
            state, value = TrialState.COMPLETE, told(worst if cost is None else cost)
        yield optuna_view.frozen(trial, params, distributions, state, value, steps)
