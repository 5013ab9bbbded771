"""Which running trials must end between their evaluations, for a budget of device time to hold."""

from sweeper.protocol.stopping import NEARLY_DONE
from sweeper.search.budget.exemptions import is_owed_its_end, is_wanted
from sweeper.search.budget.remaining import RemainingBudget, is_rationed
from sweeper.search.ranking import RankedTrial
from sweeper.search.trials import Stop

SPENT = "the budget is spent"


def stops_for_time(budget: RemainingBudget) -> dict[RankedTrial, Stop]:
    """Returns the running trials to end now, each with its order.

    Until there is a winner, the likeliest is kept, and the others end once all the time that is left is needed for it.
    """
    spec = budget.spec
    running = [trial for trial in budget.trials if trial.state == "running"]
    if spec.search:
        running = [trial for trial in running if not is_wanted(spec, trial.record)]
    kept = None
    if not budget.has_winner:
        kept = max(running, key=_likelihood, default=None)
    stops = {}
    for trial in running:
        if stop := _stop_for(trial, budget, kept):
            stops[trial] = stop
    return stops


def _likelihood(trial: RankedTrial) -> tuple[bool, bool, float]:
    """Returns a key that is higher for a trial that is likelier to become a winner soon."""
    return trial.held_cost is not None, not trial.is_barred, trial.progress


def _stop_for(trial: RankedTrial, budget: RemainingBudget, kept: RankedTrial | None) -> Stop | None:
    if trial.progress >= NEARLY_DONE or is_owed_its_end(budget.spec, trial, budget.trials, budget.context):
        return None  # it may be saving a winner
    if budget.left <= 0:
        if _may_complete_now(trial, budget, is_kept=trial is kept):
            return Stop("complete", f"ended early: {SPENT}")
        if budget.has_complete and trial.is_barred:
            return Stop("pruned", SPENT)
    if _must_yield(trial, budget, kept):
        return Stop("pruned", SPENT)
    return None


def _must_yield(trial: RankedTrial, budget: RemainingBudget, kept: RankedTrial | None) -> bool:
    """Tells whether no time is left for this trial, beyond what the one that is kept needs."""
    if trial is kept or budget.holds_best_score(trial):
        return False
    if kept is None:
        return budget.left <= 0
    return budget.left <= (1 - kept.progress) * kept.weight


def _may_complete_now(trial: RankedTrial, budget: RemainingBudget, *, is_kept: bool) -> bool:
    if budget.spec.sweep.select != "best" or not trial.curve:
        return False
    if trial.held_cost is None:  # it cannot win, unless the limits are loosened
        return is_kept and not budget.has_complete
    return is_kept or trial is budget.leader or not is_rationed(budget.spec)
