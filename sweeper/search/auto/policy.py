"""What `pruner: auto` does with a trial at an evaluation, and which parked trial it promotes."""

import math

from sweeper.search.auto.acquisition import Acquisition, Prospect
from sweeper.search.budget import RemainingBudget
from sweeper.search.ranking import RankedTrial
from sweeper.search.trials import Context, Stop
from sweeper.spec.settings import Spec

# A trial goes on while it is worth this share of the best other choice.
STAYS_IF_PARKING = 0.8  # parking takes time
STAYS_IF_PRUNING = 0.5  # and pruning is for good
LEAST_CHANCE = 0.02  # of winning, for training that no other choice competes for
LIKELY = 0.5  # such a trial is not pruned while it is affordable, and without a budget it is not parked either


def judge(spec: Spec, trial: RankedTrial, budget: RemainingBudget, context: Context) -> Stop | None:
    """Returns the order for a trial that has just been evaluated, or None if it goes on."""
    leads = trial is budget.leader
    if trial.is_barred and not leads:
        return _stop(trial, trial.describe_latest(), context)
    if not budget.affords(trial):
        reason = f"{trial.describe_latest()}, and the budget does not reach to its end"
        if budget.holds_best_score(trial):
            return Stop("complete", f"ended early: {reason}")
        return _stop(trial, reason, context)
    if context.parks and _needs_a_rival(spec, budget):
        return _wait(trial, f"{trial.describe_latest()}, and it waits for a second trial to be compared with", context)
    if leads:
        return _judge_leader(spec, trial, budget, context)
    return _judge_follower(spec, trial, budget, context)


def _judge_leader(spec: Spec, trial: RankedTrial, budget: RemainingBudget, context: Context) -> Stop | None:
    """Lets the leader go on, unless it is past its best and may as well complete with that."""
    has_worsened = trial.curve[-1].cost > min(point.cost for point in trial.curve)
    if not (has_worsened and budget.holds_best_score(trial)):
        return None
    prospect, rival = _weigh(spec, trial, budget, context)
    if _is_worth_it(prospect, rival, STAYS_IF_PRUNING) and budget.ration_allows(trial):
        return None
    if prospect.chance >= LIKELY:
        return None
    reason = f"{trial.describe_latest()}, worse than its best, and it had {_odds(prospect)}"
    return Stop("complete", f"ended early: {reason}")


def _judge_follower(spec: Spec, trial: RankedTrial, budget: RemainingBudget, context: Context) -> Stop | None:
    prospect, rival = _weigh(spec, trial, budget, context)
    can_park = context.parks and trial.progress > trial.record.parked_at
    share = STAYS_IF_PARKING if can_park else STAYS_IF_PRUNING
    if _is_worth_it(prospect, rival, share) and budget.ration_allows(trial):
        return None
    if prospect.chance >= LIKELY and (spec.sweep.budget is None or not can_park):
        return None
    return _wait(trial, f"{trial.describe_latest()}, and it had {_odds(prospect)}", context)


def promoted(spec: Spec, budget: RemainingBudget, context: Context) -> RankedTrial | None:
    """Returns the parked trial to go on with, unless a new one is worth more."""
    if _needs_a_rival(spec, budget):
        return None
    parked = budget.promotable()
    if not parked:
        return None
    if budget.leader in parked:
        return budget.leader
    acquisition = Acquisition(spec, budget.trials, context)
    prospects = acquisition.prospects(parked)
    likeliest = max(parked, key=lambda trial: prospects[trial].chance)
    if prospects[likeliest].chance >= LIKELY and spec.sweep.budget is None:
        return likeliest
    best = max(filter(budget.ration_allows, parked), key=lambda trial: prospects[trial].worth, default=None)
    if best is not None and _is_worth_it(prospects[best], _worth_of_a_new_trial(acquisition, budget), share=1.0):
        return best
    return None


def _weigh(spec: Spec, trial: RankedTrial, budget: RemainingBudget, context: Context) -> tuple[Prospect, float]:
    """Returns the trial's prospect, and the worth of the best other use of its slot."""
    acquisition = Acquisition(spec, budget.trials, context, judged=trial)
    parked = [other for other in budget.promotable() if budget.ration_allows(other)]
    prospects = acquisition.prospects([trial, *parked])
    rivals = [_worth_of_a_new_trial(acquisition, budget), *(prospects[other].worth for other in parked)]
    return prospects[trial], max(rivals)


def _worth_of_a_new_trial(acquisition: Acquisition, budget: RemainingBudget) -> float:
    if not budget.may_start():
        return 0.0
    candidates = acquisition.new_points({})
    if not candidates:
        return 0.0
    variant = budget.spec.variant_key(candidates[0].point)
    if not any(trial.variant == variant for trial in budget.trials):
        return math.inf  # a variant's first look
    return candidates[0].worth


def _is_worth_it(prospect: Prospect, rival: float, share: float) -> bool:
    """Tells whether a trial is worth that share of its rival, and without one, whether it has any chance."""
    return prospect.worth >= share * rival and (rival > 0 or prospect.chance >= LEAST_CHANCE)


def _needs_a_rival(spec: Spec, budget: RemainingBudget) -> bool:
    """Tells whether the first point, a guess, is checked against another: if one can then end by half the budget."""
    if len(budget.trials) != 1 or min(spec.sweep.trials, spec.points) < 2:
        return False
    return budget.left >= 2 + budget.trials[0].progress


def _odds(prospect: Prospect) -> str:
    if prospect.chance >= 0.01:
        return f"a {prospect.chance:.0%} chance of a new best score"
    return "under a 1% chance of a new best score"


def _wait(trial: RankedTrial, reason: str, context: Context) -> Stop | None:
    """Returns the order to park the trial, or to prune it where parking does not work."""
    if not context.parks:
        return Stop("pruned", reason)
    if trial.progress <= trial.record.parked_at:  # its script has started over
        return None
    return Stop("paused", reason)


def _stop(trial: RankedTrial, reason: str, context: Context) -> Stop:
    """Returns the order for a trial that must not go on, even if it cannot be parked."""
    return _wait(trial, reason, context) or Stop("pruned", reason)
