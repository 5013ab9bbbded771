"""The next point to try: never one that was tried before. Every sampler is asked along this one path."""

import copy
import functools
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import optuna

from sweeper.protocol.messages import Params
from sweeper.search import compat, optuna_view, samplers
from sweeper.search.auto.acquisition import Acquisition
from sweeper.search.ranking import RankedTrial
from sweeper.search.sampler_history import history_for
from sweeper.search.trials import Context
from sweeper.search.variants import open_variants, whose_turn
from sweeper.spec import classes
from sweeper.spec.settings import Spec
from sweeper.spec.space import Range, Space, point_id, space_size
from sweeper.spec.variants import Variant


@dataclass(frozen=True)
class Proposal:
    params: Params
    optuna_attrs: dict[str, Any] = field(default_factory=dict)  # what the sampler noted, for the trial to keep


def propose(spec: Spec, trials: Sequence[RankedTrial], context: Context) -> Proposal | None:
    """Returns the next point, or None once a finite space is used up or no variant is affordable."""
    for point in spec.sweep.start_from:
        if not _was_tried(spec, point, trials) and open_variants(spec, trials, context, point, within_budget=True):
            return fill_in(spec, trials, point, context)
    return _first_new(_proposals(spec, trials, {}, context, within_budget=True), trials)


def fill_in(spec: Spec, trials: Sequence[RankedTrial], given: Params, context: Context) -> Proposal:
    """Returns `given`, with the names that it leaves out sampled. It repeats a point only if no other is left."""
    new = _first_new(_proposals(spec, trials, given, context, within_budget=False), trials)
    return new or next(_proposals(spec, trials, given, context, within_budget=False))


def ask_sampler(spec: Spec, variant: Variant, trials: Sequence[RankedTrial], context: Context) -> Proposal | None:
    """Returns the sampler's own next point for a variant. Nothing stands in for it if it fails."""
    if not _free_space(variant, variant.values):
        return None
    return next(_ask(spec.sweep.sampler, spec, trials, context, variant=variant, fixed=variant.values), None)


def _was_tried(spec: Spec, given: Params, trials: Sequence[RankedTrial]) -> bool:
    """Tells whether some trial has all of these values."""
    for variant in spec.variants:
        if variant.admits(given):
            fixed = _exact(variant.space, given)
            if any(fixed.items() <= trial.params.items() for trial in trials):
                return True
    return False


def _exact(space: Space, point: Params) -> Params:
    """Returns each value as the space itself writes it: 16, not 16.0."""
    exact = {}
    for name, value in point.items():
        dimension = space[name]
        if isinstance(dimension, Range):
            exact[name] = dimension.snap(value)
        else:
            exact[name] = dimension[dimension.index(value)]
    return exact


def _free_space(variant: Variant, fixed: Params) -> Space:
    return {name: dimension for name, dimension in variant.space.items() if name not in fixed}


def _first_new(proposals: Iterator[Proposal], trials: Sequence[RankedTrial]) -> Proposal | None:
    tried = {point_id(trial.params) for trial in trials}
    return next((proposal for proposal in proposals if point_id(proposal.params) not in tried), None)


def _proposals(
    spec: Spec, trials: Sequence[RankedTrial], given: Params, context: Context, *, within_budget: bool
) -> Iterator[Proposal]:
    """Yields the sampler's points, then ever plainer ones: no history may make a study unrunnable."""
    sampler = spec.sweep.sampler
    variants = open_variants(spec, trials, context, given, within_budget=within_budget)
    for variant in _in_order(variants, spec, trials, given, context):
        fixed = _exact(variant.space, given) | variant.values
        free = _free_space(variant, fixed)
        ask = functools.partial(_ask, spec=spec, trials=trials, context=context, variant=variant, fixed=fixed)
        if free:
            try:
                yield from ask(sampler)
            except Exception as error:
                context.warn(f"The sampler {classes.name_of(sampler)} failed, so a point is drawn at random: {error!r}")
            if sampler not in ("grid", "random"):
                yield from ask("random")
        if space_size(free) < math.inf:
            yield from ask("grid")


def _in_order(
    variants: Sequence[Variant], spec: Spec, trials: Sequence[RankedTrial], given: Params, context: Context
) -> list[Variant]:
    """Returns the sampler's choice of variant, then the least tried. Its point is then drawn from its own history."""
    counts = Counter(trial.variant for trial in trials)
    first = whose_turn(variants, trials)
    first.sort(key=lambda variant: (counts[variant.key], variant.key not in context.loaded))
    if len(first) > 1:
        try:
            chosen = _chosen_key(first, spec, trials, given, context)
            first.sort(key=lambda variant: variant.key != chosen)
        except Exception as error:
            sampler = classes.name_of(spec.sweep.sampler)
            context.warn(f"The sampler {sampler} failed, so the least tried variant is next: {error!r}")
    return [*first, *(variant for variant in variants if variant not in first)]


def _chosen_key(
    variants: Sequence[Variant], spec: Spec, trials: Sequence[RankedTrial], given: Params, context: Context
) -> str | None:
    """Returns the key of the variant that the sampler prefers, if it is one that learns."""
    if spec.sweep.sampler in ("grid", "random", "qmc"):
        return None
    if spec.sweep.sampler == "auto":
        candidates = Acquisition(spec, trials, context).new_points(given)
        return spec.variant_key(candidates[0].point) if candidates else None
    among = replace(variants[0], values={}, space={"variant": [variant.key for variant in variants]})
    shown = [_as_choice(trial, among) for trial in trials]
    proposal = next(_ask("tpe", spec, shown, context, variant=among, fixed={}))
    return str(proposal.params["variant"])


def _as_choice(trial: RankedTrial, among: Variant) -> RankedTrial:
    """Returns the trial as one of `among`, whose only searched name is the variant."""
    shown = copy.copy(trial)
    shown.params = {"variant": trial.variant}
    shown.variant = among.key
    shown.optuna_attrs = {}
    return shown


def _ask(
    sampler: Any, spec: Spec, trials: Sequence[RankedTrial], context: Context, *, variant: Variant, fixed: Params
) -> Iterator[Proposal]:
    """Yields one sampler's tries at a point of the variant that has the `fixed` values."""
    with warnings.catch_warnings(action="ignore"):  # that a sampler is experimental
        choice = samplers.choose(sampler, spec, trials, context, space=_free_space(variant, fixed), fixed=fixed)
    coding = choice.coding
    study = optuna_view.throwaway_study(spec, sampler=choice.sampler, directed=coding.as_written)
    study_notes: dict[str, Any] = {}
    if choice.shown:
        siblings = [trial for trial in trials if trial.variant == variant.key]
        for trial in siblings:
            study_notes |= trial.optuna_attrs.get("study", {})
        compat.restore_study_notes(study, study_notes)
        study.add_trials(history_for(choice, spec, siblings))
    tries = 0
    while tries < min(choice.tries, space_size(coding.space)):
        tries += 1
        try:
            with warnings.catch_warnings(action="ignore"):
                asked = study.ask(coding.distributions)
        except StopIteration:  # a list of points is used up
            return
        point = coding.decode(asked.params) | fixed
        yield Proposal({name: point[name] for name in variant.space}, _new_notes(study, asked.number, study_notes))


def _new_notes(study: optuna.Study, number: int, study_notes: dict[str, Any]) -> dict[str, Any]:
    """Returns what the sampler has noted on that trial, and on the study beyond `study_notes`."""
    notes = {}
    on_trial = study.get_trials(deepcopy=False)[number].system_attrs
    if on_trial:
        notes["trial"] = on_trial
    on_study = {key: value for key, value in compat.study_notes(study).items() if study_notes.get(key) != value}
    if on_study:
        notes["study"] = on_study
    return notes
