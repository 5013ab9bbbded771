"""Every decision of the search, from the stored history alone: what a free slot runs, and whether a trial goes on."""

import math
from collections.abc import Sequence

from sweeper.protocol.stopping import NEARLY_DONE, judged_fraction
from sweeper.search import pruning, sampling
from sweeper.search.auto import policy
from sweeper.search.auto.curves import rungs_of
from sweeper.search.budget import Purse, is_rationed
from sweeper.search.endings import is_owed_its_end
from sweeper.search.leaning import leaning_on_loss
from sweeper.search.limits import is_barred, is_on_front, within_limits
from sweeper.search.sampling import Proposal
from sweeper.search.threads import on_one_core
from sweeper.search.trials import Context, Past, Stop, curve, held_cost, is_wanted, standing_at, stated
from sweeper.search.variants import is_owed_a_look
from sweeper.spec import classes
from sweeper.spec.settings import Spec

SPENT = "the budget is spent"


@on_one_core()
def next_trial(spec: Spec, trials: Sequence[Past], context: Context) -> int | Proposal | None:
    """A known trial's number, a new trial's values, or nothing to do. An interrupted trial comes first."""
    trials = _as_judged(spec, trials, context)
    purse = Purse(spec, trials, context)
    waits = [trial for trial in trials if trial.state in ("paused", "waiting") and context.can_run(trial.variant)]
    waits = [
        each for each in waits if not (each.parked and is_rationed(spec)) or is_owed_a_look(spec, each, trials, context)
    ]
    if ready := [trial for trial in waits if _must_run(spec, trial, trials, context) or purse.affords(trial)]:
        return min(
            ready, key=lambda trial: (trial.state != "paused", trial.variant not in context.holds, trial.number)
        ).number
    try:
        promoted = policy.promoted(spec, purse, context) if is_rationed(spec) else None
    except Exception as error:  # no history may make a study unrunnable
        context.warn(f"The pruner auto could not compare the parked trials, so the furthest goes on: {error!r}")
        promoted = max(purse.parked(), key=lambda trial: trial.progress, default=None)
    if promoted:
        return promoted.number
    return sampling.propose(spec, trials, context) if purse.may_start() else None


def _must_run(spec: Spec, trial: Past, trials: Sequence[Past], context: Context) -> bool:
    return is_wanted(spec, trial) or is_owed_its_end(spec, trial, trials, context)


def _as_judged(spec: Spec, trials: Sequence[Past], context: Context) -> list[Past]:
    return within_limits(spec, leaning_on_loss(spec, trials), context)


def decision_points(spec: Spec) -> list[float]:
    if spec.sweep.pruner == "auto":
        return rungs_of(spec)
    return [] if spec.sweep.pruner == "none" else spec.sweep.evaluate_at


def decide(
    spec: Spec, trial: Past, others: Sequence[Past], context: Context, untuned_loss: float | None = None
) -> Stop | None:
    """Judges the trial's latest evaluation, if it is its first at or past a decision point."""
    reached = [0.0, 0.0] + [progress for progress, _ in curve(spec, trial)]
    at = judged_fraction(decision_points(spec), *reached[-2:])
    if at is None or is_wanted(spec, trial):
        return None
    try:
        with on_one_core():
            return _decide_at(spec, trial, others, context, at, _is_untuned(trial, untuned_loss))
    except Exception as error:
        context.warn(
            f"The pruner {classes.name_of(spec.sweep.pruner)} could not judge a trial, which goes on: {error!r}"
        )
        return None


def _decide_at(
    spec: Spec, given: Past, given_others: Sequence[Past], context: Context, at: float, is_untuned: bool
) -> Stop | None:
    trial, *others = _as_judged(spec, [given, *given_others], context)
    purse = Purse(spec, sorted([*others, trial], key=lambda each: each.number), context)
    if is_owed_its_end(spec, trial, others, context):
        return None
    if purse.runs_out_for(trial):
        why = f"{stated(spec, trial)}, and the budget does not reach to its next evaluation"
        if held_cost(spec, trial) is None and purse.has_complete:
            return Stop("pruned", why)
        return Stop("complete", f"ended early: {why}")
    if spec.sweep.pruner != "auto":
        if spec.sweep.pruner not in ("median", "halving"):  # one of Optuna's may have thresholds of the user's
            trial, others = given, list(given_others)
        peers = [other for other in others if other.variant == trial.variant]
        is_spared = is_untuned or is_on_front(spec, trial, peers, at)
        return None if is_spared else pruning.judge(spec, trial, peers, at, context)
    is_spared = is_untuned or is_owed_a_look(spec, trial, purse.trials, context)
    is_spared = is_spared or (is_on_front(spec, trial, others, at) and purse.allows(trial))
    if not is_rationed(spec) or (is_spared and purse.affords(trial)):
        return None
    return policy.judge(spec, trial, purse, context)


def _is_untuned(trial: Past, untuned_loss: float | None) -> bool:
    """As after the one step whose learning rate is 0. Then there is nothing to judge yet."""
    loss = trial.history[0].scores.get("eval_loss") if len(trial.history) == 1 else None
    return loss is not None and untuned_loss is not None and math.isclose(loss, untuned_loss, rel_tol=1e-3)


def crowded_out(spec: Spec, trials: Sequence[Past], context: Context) -> list[Past]:
    """The parked trials beyond `keep_parked`: those that were beaten by the largest share of their peers."""
    if sum(trial.parked for trial in trials) <= spec.sweep.keep_parked:
        return []
    trials = _as_judged(spec, trials, context)
    parked, leader = [trial for trial in trials if trial.parked], Purse(spec, trials, context).leader

    def beaten(trial: Past) -> float:
        if trial is leader:
            return -1
        at = max((at for at in rungs_of(spec) if at <= trial.progress + 1e-9), default=0.0)
        own, *peers = (standing_at(spec, each, at) for each in (trial, *trials[-200:]))
        scores = [score for score in peers if score is not None]
        return sum(own is None or score < own for score in scores) / (len(scores) + 1)

    return sorted(parked, key=beaten)[spec.sweep.keep_parked :]


def out_of_time(spec: Spec, trials: Sequence[Past], context: Context) -> list[tuple[Past, Stop]]:
    """The running trials to end now, between their evaluations, for a budget of device time to hold.

    Until there is a winner, the likeliest is kept, and the others end once all the time that is left is needed for it.
    """
    given, trials = {trial.number: trial for trial in trials}, _as_judged(spec, trials, context)
    purse = Purse(spec, trials, context)
    running = [trial for trial in trials if trial.state == "running" and not (spec.search and is_wanted(spec, trial))]
    kept = None if purse.has_winner else max(running, key=lambda trial: _likelihood(spec, trial), default=None)
    needed = (1 - kept.progress) * kept.weight if kept else 0
    ended = []
    for trial in running:
        if trial.progress >= NEARLY_DONE or is_owed_its_end(spec, trial, trials, context):
            continue  # it may be saving a winner
        is_hopeless = purse.left <= 0 and purse.has_complete and is_barred(spec, trial)
        must_yield = trial is not kept and purse.left <= needed and not _holds_the_lead(spec, trial, purse)
        if purse.left <= 0 and _may_complete_now(spec, trial, purse, trial is kept):
            ended.append((trial, Stop("complete", f"ended early: {SPENT}")))
        elif is_hopeless or must_yield:
            ended.append((trial, Stop("pruned", SPENT)))
    return [(given[trial.number], stop) for trial, stop in ended]


def _likelihood(spec: Spec, trial: Past) -> tuple[bool, bool, float]:
    """Higher for a trial that is likelier to become a winner soon."""
    return held_cost(spec, trial) is not None, not is_barred(spec, trial), trial.progress


def _holds_the_lead(spec: Spec, trial: Past, purse: Purse) -> bool:
    return trial is purse.leader and spec.sweep.select == "best" and held_cost(spec, trial) is not None


def _may_complete_now(spec: Spec, trial: Past, purse: Purse, is_kept: bool) -> bool:
    if spec.sweep.select != "best" or not curve(spec, trial):
        return False
    if held_cost(spec, trial) is None:  # it cannot win, unless the limits are loosened
        return is_kept and not purse.has_complete
    return is_kept or trial is purse.leader or not is_rationed(spec)
