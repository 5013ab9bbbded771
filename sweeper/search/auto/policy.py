"""What `pruner: auto` does with a trial at an evaluation, and which parked trial it promotes."""

import math

from sweeper.search.auto.acquisition import Outlook, Prospect
from sweeper.search.budget import Purse
from sweeper.search.limits import is_barred
from sweeper.search.trials import Context, Past, Stop, curve, held_cost, stated
from sweeper.spec.settings import Spec

# A trial goes on while it is worth this share of the best other choice: parking takes time, and pruning is for good.
STAYS_IF_PARKING, STAYS_IF_PRUNING = 0.8, 0.5
LEAST_CHANCE = 0.02  # of winning, for training that no other choice competes for
LIKELY = 0.5  # such a trial is not pruned while it is affordable, and without a budget it is not parked either


def judge(spec: Spec, trial: Past, purse: Purse, context: Context) -> Stop | None:
    own = [value for _, value in curve(spec, trial)]
    leads, worsened = purse.leader is trial, spec.sweep.select == "best" and own[-1] > min(own)
    can_win = leads and spec.sweep.select == "best" and held_cost(spec, trial) is not None
    if is_barred(spec, trial) and not leads:
        return _stop(trial, stated(spec, trial), context)
    if not purse.affords(trial):
        why = f"{stated(spec, trial)}, and the budget does not reach to its end"
        return Stop("complete", f"ended early: {why}") if can_win else _stop(trial, why, context)
    if context.parks and _needs_a_rival(spec, purse):
        return _wait(trial, f"{stated(spec, trial)}, and it waits for a second trial to be compared with", context)
    if leads and not (worsened and can_win):
        return None
    outlook = Outlook(spec, purse.trials, context, judged=trial)
    prospect, *others = outlook.prospects([trial, *(other for other in purse.parked() if purse.allows(other))])
    parks = context.parks and not leads and trial.progress > trial.parked_at
    rival = max([_new_worth(outlook, purse), *(other.worth for other in others)])
    stays = STAYS_IF_PARKING if parks else STAYS_IF_PRUNING
    wins = prospect.worth >= stays * rival and _has_a_chance(prospect, rival)
    if wins and purse.allows(trial):
        return None
    if prospect.chance >= LIKELY and (spec.sweep.budget is None or not parks):
        return None
    odds = f"{f'a {prospect.chance:.0%}' if prospect.chance >= 0.01 else 'under a 1%'} chance of a new best score"
    if leads:
        return Stop("complete", f"ended early: {stated(spec, trial)}, worse than its best, and it had {odds}")
    return _wait(trial, f"{stated(spec, trial)}, and it had {odds}", context)


def _needs_a_rival(spec: Spec, purse: Purse) -> bool:
    """The first point is a guess. It is checked against another, if one can then be complete by half the budget."""
    if len(purse.trials) != 1 or min(spec.sweep.trials, spec.points) < 2:
        return False
    return purse.left >= 2 + purse.trials[0].progress


def _wait(trial: Past, reason: str, context: Context) -> Stop | None:
    if not context.parks:
        return Stop("pruned", reason)
    return Stop("paused", reason) if trial.progress > trial.parked_at else None  # else its script has started over


def _stop(trial: Past, reason: str, context: Context) -> Stop:
    """For a trial that must not go on, even if it cannot be parked."""
    return _wait(trial, reason, context) or Stop("pruned", reason)


def promoted(spec: Spec, purse: Purse, context: Context) -> Past | None:
    """The parked trial to go on with, unless a new one is worth more."""
    if _needs_a_rival(spec, purse):
        return None
    parked = purse.parked()
    if any(trial is purse.leader for trial in parked):
        return purse.leader
    if not parked:
        return None
    outlook = Outlook(spec, purse.trials, context)
    prospects = list(zip(outlook.prospects(parked), parked, strict=True))
    prospect, trial = max(prospects, key=lambda pair: pair[0].chance)
    if prospect.chance >= LIKELY and spec.sweep.budget is None:
        return trial
    if not (allowed := [pair for pair in prospects if purse.allows(pair[1])]):
        return None
    prospect, trial = max(allowed, key=lambda pair: pair[0].worth)
    rival = _new_worth(outlook, purse)
    return trial if prospect.worth >= rival and _has_a_chance(prospect, rival) else None


def _new_worth(outlook: Outlook, purse: Purse) -> float:
    best = outlook.new_points({})[:1] if purse.may_start() else []
    if best and not any(trial.variant == purse.spec.variant_key(best[0][0]) for trial in purse.trials):
        return math.inf  # a variant's first look
    return best[0][1] if best else 0.0


def _has_a_chance(prospect: Prospect, rival: float) -> bool:
    return rival > 0 or prospect.chance >= LEAST_CHANCE
