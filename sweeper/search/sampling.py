"""The next point to try: never one that was tried before. Every sampler is asked along this one path."""

import copy
import functools
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sweeper.protocol.messages import OPEN_STATES, Params
from sweeper.search import compat, optuna_view, samplers
from sweeper.search.auto.acquisition import Outlook
from sweeper.search.limits import is_barred
from sweeper.search.pruning import steps_of
from sweeper.search.trials import DEAD_STATES, EXCESS, Context, Past, curve, selected, standing_at
from sweeper.search.variants import open_variants
from sweeper.spec import classes
from sweeper.spec.settings import Spec
from sweeper.spec.space import Range, Space, point_id, space_size
from sweeper.spec.variants import Variant

BEST_SHOWN = 25


@dataclass(frozen=True)
class Proposal:
    params: Params
    optuna_attrs: dict[str, Any] = field(default_factory=dict)  # what the sampler noted, for the trial to keep


def propose(spec: Spec, trials: Sequence[Past], context: Context) -> Proposal | None:
    """None once a finite space is used up, or no variant is affordable."""
    for point in spec.sweep.start_from:
        exact = (_exact(variant.space, point) for variant in spec.variants if variant.admits(point))
        is_new = not any(fixed.items() <= trial.params.items() for fixed in exact for trial in trials)
        if is_new and open_variants(spec, trials, context, point, within_budget=True):
            return complete(spec, trials, point, context)
    return _first_new(spec, trials, {}, context, within_budget=True)


def complete(spec: Spec, trials: Sequence[Past], given: Params, context: Context) -> Proposal:
    """`given`, with the names that it leaves out sampled."""
    found = _first_new(spec, trials, given, context, within_budget=False)
    return found or next(_candidates(spec, trials, given, context, within_budget=False))


def ask_sampler(spec: Spec, variant: Variant, trials: Sequence[Past], context: Context) -> Proposal | None:
    """The sampler's own next point for a variant. Nothing stands in for it if it fails."""
    free = {name: span for name, span in variant.space.items() if name not in variant.values}
    if not free:
        return None
    return next(_asked(spec, variant, free, trials, variant.values, context, spec.sweep.sampler), None)


def _exact(space: Space, point: Params) -> Params:
    """Each value as the space itself writes it: 16, not 16.0."""
    dimensions = ((name, space[name], value) for name, value in point.items())
    return {
        name: dimension.snap(value) if isinstance(dimension, Range) else dimension[dimension.index(value)]
        for name, dimension, value in dimensions
    }


def _first_new(
    spec: Spec, trials: Sequence[Past], given: Params, context: Context, within_budget: bool
) -> Proposal | None:
    tried = {point_id(trial.params) for trial in trials}
    return next(
        (
            each
            for each in _candidates(spec, trials, given, context, within_budget)
            if point_id(each.params) not in tried
        ),
        None,
    )


def _candidates(
    spec: Spec, trials: Sequence[Past], given: Params, context: Context, within_budget: bool
) -> Iterator[Proposal]:
    """The sampler's, then ever plainer ones: no history may make a study unrunnable."""
    sampler = spec.sweep.sampler
    for variant in _variants_in_order(spec, trials, given, context, within_budget):
        fixed = _exact(variant.space, given) | variant.values
        free = {name: span for name, span in variant.space.items() if name not in fixed}
        ask = functools.partial(_asked, spec, variant, free, trials, fixed, context)
        if free:
            try:
                yield from ask(sampler)
            except Exception as error:
                context.warn(f"The sampler {classes.name_of(sampler)} failed, so a point is drawn at random: {error!r}")
            if sampler not in ("grid", "random"):
                yield from ask("random")
        if space_size(free) < math.inf:
            yield from ask("grid")


def _variants_in_order(
    spec: Spec, trials: Sequence[Past], given: Params, context: Context, within_budget: bool
) -> list[Variant]:
    """The sampler's choice, then the least tried. Any sampler then draws a point from that variant's own history."""
    counts, sampler = Counter(trial.variant for trial in trials), spec.sweep.sampler
    first = open_variants(spec, trials, context, given, within_budget=within_budget)
    every = open_variants(spec, trials, context, given, within_budget=within_budget, fair=False)
    first.sort(key=lambda each: (counts[each.key], each.key not in context.holds))
    chosen = None
    try:
        if first[1:] and sampler == "auto":
            chosen = next(
                (spec.variant_key(point) for point, _ in Outlook(spec, trials, context).new_points(given)), None
            )
        elif first[1:] and sampler not in ("grid", "random", "qmc"):
            among = replace(first[0], values={}, space={"variant": [variant.key for variant in first]})
            shown = [_as_choice(trial, among) for trial in trials]
            chosen = next(_asked(spec, among, among.space, shown, {}, context, "tpe")).params["variant"]
    except Exception as error:
        context.warn(f"The sampler {classes.name_of(sampler)} failed, so the least tried variant is next: {error!r}")
    return [*sorted(first, key=lambda each: each.key != chosen), *(each for each in every if each not in first)]


def _as_choice(trial: Past, among: Variant) -> Past:
    """Returns the trial as one of `among`, whose only searched name is the variant."""
    shown = copy.copy(trial)
    shown.params = {"variant": trial.variant}
    shown.variant = among.key
    shown.optuna_attrs = {}
    return shown


def _asked(
    spec: Spec, variant: Variant, free: Space, trials: Sequence[Past], fixed: Params, context: Context, name: Any
) -> Iterator[Proposal]:
    with warnings.catch_warnings(action="ignore"):  # that a sampler is experimental
        choice = samplers.choose(name, spec, free, trials, fixed, context)
    coding, distributions = choice.coding, choice.coding.distributions()
    study = optuna_view.throwaway_study(spec, sampler=choice.sampler, directed=coding.as_written)
    notes: dict[str, Any] = {}
    if choice.shown:
        own = [trial for trial in trials if trial.variant == variant.key]
        notes = {key: value for trial in own for key, value in trial.optuna_attrs.get("study", {}).items()}
        compat.restore_study_notes(study, notes)
        study.add_trials(_history(spec, _shown(spec, own, choice.shown), choice))
    for _ in itertools.takewhile(lambda count: count < min(choice.tries, space_size(coding.space)), itertools.count()):
        try:
            with warnings.catch_warnings(action="ignore"):
                asked = study.ask(distributions)
        except StopIteration:  # a list of points is used up
            return
        noted = study.get_trials(deepcopy=False)[asked.number].system_attrs
        changed = {key: value for key, value in compat.study_notes(study).items() if notes.get(key) != value}
        point, attrs = coding.decode(asked.params) | fixed, {"trial": noted, "study": changed}
        yield Proposal({key: point[key] for key in variant.space}, {key: each for key, each in attrs.items() if each})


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
    others = _other_values(spec, trials, coding.as_written)
    for trial, cost, more in zip(trials, costs, others, strict=True):
        params = coding.encode(trial.params)
        steps = {step: told(value) for step, value in steps_of(spec, trial).items()} if cost is not None else {}
        if params is None:
            state, value = TrialState.FAIL, None
        elif trial.state in OPEN_STATES and not trial.parked:
            state, value = TrialState.RUNNING, None
        elif trial.state != "complete" and isinstance(choice.sampler, optuna.samplers.TPESampler) and not more:
            state, value = TrialState.PRUNED, None
        else:
            state, value = TrialState.COMPLETE, [told(worst if cost is None else cost), *more]
        shown = optuna_view.frozen(trial, params, distributions, state, value, {} if more else steps)
        if spec.sweep.limits:
            shown.set_constraint("limits", _excess(spec, trial))
        yield shown


def _excess(spec: Spec, trial: Past) -> float:
    """Optuna's samplers rank a trial whose constraint is above 0 behind all others, pruned ones too."""
    if not is_barred(spec, trial):
        return 0.0
    return float(next(point.scores[EXCESS] for point in reversed(trial.history) if EXCESS in point.scores))


def _other_values(spec: Spec, trials: Sequence[Past], directed: bool) -> list[list[float]]:
    """For each trial, the objectives after the first. Without a score, it has the worst."""
    values: list[list[float]] = [[] for _ in trials]
    for objective in spec.objectives[1:]:
        points = (selected(spec, trial) for trial in trials)
        costs = [objective.rank(point.scores)[0] if point else math.inf for point in points]
        worst = max(filter(math.isfinite, costs), default=0.0)
        for own, cost in zip(values, costs, strict=True):
            own.append(objective.score(min(cost, worst)) if directed else min(cost, worst))
    return values
