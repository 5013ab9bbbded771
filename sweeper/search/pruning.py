"""Pruners other than `auto`. Each judges a trial against its peers at the same fraction of their examples."""

import fractions
import functools
import math
import statistics
import warnings
from collections.abc import Sequence

import optuna
from optuna.trial import TrialState

from sweeper.protocol.messages import OPEN_STATES
from sweeper.search import optuna_view
from sweeper.search.trials import DEAD_STATES, FLAT, PAST, Context, Past, Stop, curve, standing_at, stated
from sweeper.spec import classes
from sweeper.spec.settings import Spec

MEDIAN_PEERS = 3


def judge(spec: Spec, trial: Past, others: Sequence[Past], at: float, context: Context) -> Stop | None:
    if spec.sweep.pruner in ("median", "halving"):
        reason = _below_peers(spec, trial, others, at)
    else:
        prunes = _optuna_prunes(spec, trial, others, context)
        reason = f"{stated(spec, trial)}, and {classes.name_of(spec.sweep.pruner)} pruned it" if prunes else None
    return Stop("pruned", reason) if reason else None


@functools.cache
def _steps(*evaluate_at: float) -> list[int]:
    """The smallest whole numbers in proportion to the fractions: 1, 2, 4 and 8 by default."""
    exact = [fractions.Fraction(at).limit_denominator(10_000) for at in evaluate_at]
    whole = [round(at * math.lcm(*(each.denominator for each in exact))) for at in exact]
    return [step // math.gcd(*whole) for step in whole]


def steps_of(spec: Spec, trial: Past) -> dict[int, float]:
    """Its cost at its first evaluation at or past each fraction, by a step that means the same in every trial."""
    points, evaluate_at = curve(spec, trial), spec.sweep.evaluate_at
    firsts = (next((cost for progress, cost in points if progress >= at - 1e-9), None) for at in evaluate_at)
    return {step: cost for step, cost in zip(_steps(*evaluate_at), firsts, strict=True) if cost is not None}


def _optuna_prunes(spec: Spec, trial: Past, others: Sequence[Past], context: Context) -> bool:
    """Optuna's median passes over peers that still run, so those that have got as far are shown as complete."""
    if isinstance(setting := spec.sweep.pruner, str):
        first, *_, last = _steps(*spec.sweep.evaluate_at) * 2
        pruner = optuna.pruners.HyperbandPruner(first, last, reduction_factor=2)
    else:
        pruner = classes.build(setting, context.folder)
    study = optuna_view.throwaway_study(spec, pruner=pruner, directed=True)
    coding = optuna_view.Coding(spec.variant(trial.variant).space, as_written=True)
    reached, distributions = len(steps_of(spec, trial)), coding.distributions()
    everyone = sorted([*others, trial], key=lambda each: each.number)
    for each in everyone:
        steps = {step: spec.objective.score(cost) for step, cost in steps_of(spec, each).items()}
        state, value = TrialState.RUNNING if each.state in OPEN_STATES else TrialState.PRUNED, None
        is_as_far = each.state == "complete" or (each.state in OPEN_STATES and len(steps) >= reached)
        if each is not trial and steps and is_as_far:
            state = TrialState.COMPLETE
            value = spec.objective.score(standing_at(spec, each, curve(spec, each)[-1][0]) or 0)
        shown = {} if each.state in DEAD_STATES else steps
        study.add_trial(optuna_view.frozen(each, coding.encode(each.params), distributions, state, value, shown))
    place = [each is trial for each in everyone].index(True)
    with warnings.catch_warnings(action="ignore"):
        prunes = pruner.prune(study, study.get_trials(deepcopy=False)[place])
    if noted := study.get_trials(deepcopy=False)[place].system_attrs:  # successive halving compares these later
        trial.optuna_attrs = trial.optuna_attrs | {"trial": noted}
    return bool(prunes)


def _below_peers(spec: Spec, trial: Past, others: Sequence[Past], at: float) -> str | None:
    own = standing_at(spec, trial, at)
    found = (standing_at(spec, other, at) for other in others if other.state != "diverged")
    peers = [value for value in found if value is not None]
    assert own is not None
    score = spec.objective.score
    latest = trial.history[-1].scores
    is_rewritten = FLAT in latest or PAST in latest  # so its score is not one to show
    if is_rewritten:
        found_at = f"{stated(spec, trial)}, which"
    else:
        found_at = f"at {at:.1%} its {spec.sweep.metric} of {score(own):.4g}".replace(".0%", "%")
    if spec.sweep.pruner == "median":
        if len(peers) >= MEDIAN_PEERS and own > (median := statistics.median(peers)):
            shown = "" if is_rewritten else f", {score(median):.4g}"
            return f"{found_at} was worse than the median of {len(peers)} trials{shown}"
    elif (better := sum(value < own for value in peers)) >= math.ceil((len(peers) + 1) / 2):
        return f"{found_at} ranked {better + 1} of {len(peers) + 1}, and only the better half goes on"
    return None
