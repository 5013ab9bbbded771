"""Pruners other than `auto`. Each judges a trial against its peers at the same fraction of their examples."""

import fractions
import functools
import math
import statistics
import warnings
from collections.abc import Sequence

import optuna
from optuna.trial import FrozenTrial, TrialState

from sweeper.search import optuna_view
from sweeper.search.optuna_view import Coding
from sweeper.search.ranking import RankedTrial
from sweeper.search.trials import Context, Stop
from sweeper.spec import classes
from sweeper.spec.settings import Spec

OUR_PRUNERS = ("median", "halving")  # the others are Optuna's
MEDIAN_PEERS = 3


def judge(spec: Spec, trial: RankedTrial, peers: Sequence[RankedTrial], at: float, context: Context) -> Stop | None:
    """Returns the order to prune the trial, if the study's pruner gives one at this fraction."""
    if spec.sweep.pruner in OUR_PRUNERS:
        return _judge_by_peers(spec, trial, peers, at)
    if _optuna_prunes(spec, trial, peers, context):
        return Stop("pruned", f"{trial.describe_latest()}, and {classes.name_of(spec.sweep.pruner)} pruned it")
    return None


def _judge_by_peers(spec: Spec, trial: RankedTrial, peers: Sequence[RankedTrial], at: float) -> Stop | None:
    cost = trial.standing_at(at)
    assert cost is not None
    standings = [peer.standing_as_peer(at) for peer in peers]
    peer_costs = [standing for standing in standings if standing is not None]
    shows_scores = not trial.curve[-1].has_stand_in_cost
    if shows_scores:
        subject = f"at {at:.1%} its {spec.sweep.metric} of {spec.objective.score(cost):.4g}".replace(".0%", "%")
    else:
        subject = f"{trial.describe_latest()}, which"

    if spec.sweep.pruner == "halving":
        better = sum(peer_cost < cost for peer_cost in peer_costs)
        total = len(peer_costs) + 1
        if better < math.ceil(total / 2):
            return None
        return Stop("pruned", f"{subject} ranked {better + 1} of {total}, and only the better half goes on")

    if len(peer_costs) < MEDIAN_PEERS:
        return None
    median = statistics.median(peer_costs)
    if cost <= median:
        return None
    reason = f"{subject} was worse than the median of {len(peer_costs)} trials"
    if shows_scores:
        reason += f", {spec.objective.score(median):.4g}"
    return Stop("pruned", reason)


@functools.cache
def _steps(*evaluate_at: float) -> list[int]:
    """Returns the smallest whole numbers in proportion to the fractions: 1, 2, 4 and 8 by default."""
    exact = [fractions.Fraction(at).limit_denominator(10_000) for at in evaluate_at]
    denominator = math.lcm(*(fraction.denominator for fraction in exact))
    whole = [round(fraction * denominator) for fraction in exact]
    return [step // math.gcd(*whole) for step in whole]


def steps_of(spec: Spec, trial: RankedTrial) -> dict[int, float]:
    """Returns its cost at its first evaluation at or past each fraction, by a step that all trials share."""
    evaluate_at = spec.sweep.evaluate_at
    costs = {}
    for step, at in zip(_steps(*evaluate_at), evaluate_at, strict=True):
        first = next((point for point in trial.curve if point.progress >= at - 1e-9), None)
        if first is not None:
            costs[step] = first.cost
    return costs


def _optuna_prunes(spec: Spec, trial: RankedTrial, peers: Sequence[RankedTrial], context: Context) -> bool:
    pruner = _build_pruner(spec, context)
    study = optuna_view.throwaway_study(spec, pruner=pruner, directed=True)
    coding = Coding(spec.variant(trial.variant).space, as_written=True)
    everyone = sorted([*peers, trial], key=lambda ranked: ranked.number)
    for shown in everyone:
        study.add_trial(_as_shown_to_pruner(spec, shown, coding, judged=trial))
    place = everyone.index(trial)
    with warnings.catch_warnings(action="ignore"):
        prunes = pruner.prune(study, study.get_trials(deepcopy=False)[place])
    notes = study.get_trials(deepcopy=False)[place].system_attrs
    if notes:  # successive halving compares these later
        trial.record.optuna_attrs = trial.optuna_attrs | {"trial": notes}
    return bool(prunes)


def _build_pruner(spec: Spec, context: Context) -> optuna.pruners.BasePruner:
    if isinstance(spec.sweep.pruner, str):
        steps = _steps(*spec.sweep.evaluate_at)
        return optuna.pruners.HyperbandPruner(steps[0], steps[-1], reduction_factor=2)
    pruner: optuna.pruners.BasePruner = classes.build(spec.sweep.pruner, context.folder)
    return pruner


def _as_shown_to_pruner(spec: Spec, trial: RankedTrial, coding: Coding, judged: RankedTrial) -> FrozenTrial:
    """Returns the trial for Optuna, whose median passes over running peers. Those as far on are shown as complete."""
    score = spec.objective.score
    steps = {step: score(cost) for step, cost in steps_of(spec, trial).items()}
    is_as_far = trial.state == "complete" or (trial.is_open and len(steps) >= len(steps_of(spec, judged)))
    if trial is not judged and steps and is_as_far:
        values = [score(trial.final_cost or 0)]
        return optuna_view.frozen(trial, coding, TrialState.COMPLETE, values=values, steps=steps)
    if trial.is_open:
        return optuna_view.frozen(trial, coding, TrialState.RUNNING, steps=steps)
    if trial.has_died:
        return optuna_view.frozen(trial, coding, TrialState.PRUNED)
    return optuna_view.frozen(trial, coding, TrialState.PRUNED, steps=steps)
