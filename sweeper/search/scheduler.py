"""Every decision of the search, from the stored history alone: what a free slot runs, and whether a trial goes on."""

import math
from collections.abc import Sequence

from sweeper.protocol.stopping import judged_fraction
from sweeper.search import pruning, sampling
from sweeper.search.auto import policy
from sweeper.search.budget import RemainingBudget, is_owed_its_end, is_rationed, is_wanted, stops_for_time
from sweeper.search.ranking import RankedTrial, as_reported, is_on_front, rank_trials
from sweeper.search.rungs import rungs_of
from sweeper.search.sampling import Proposal
from sweeper.search.threads import on_one_core
from sweeper.search.trials import Context, Stop, scored_points
from sweeper.search.variants import is_owed_a_look
from sweeper.spec import classes
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord

MOST_PEERS = 200  # a parked trial is compared with so many of the latest


@on_one_core()
def next_trial(spec: Spec, records: Sequence[TrialRecord], context: Context) -> int | Proposal | None:
    """Returns a known trial's number, a new trial's values, or None if there is nothing to do."""
    trials = rank_trials(spec, records, context)
    budget = RemainingBudget(spec, trials, context)
    known = _interrupted_or_waiting(spec, budget, context) or _promoted(spec, budget, context)
    if known:
        return known.number
    if budget.may_start():
        return sampling.propose(spec, trials, context)
    return None


def _interrupted_or_waiting(spec: Spec, budget: RemainingBudget, context: Context) -> RankedTrial | None:
    """Returns the trial that runs without being weighed against others. An interrupted one comes first."""
    ready = []
    for trial in budget.open:
        if trial.state == "running":
            continue
        if trial.parked and is_rationed(spec) and not is_owed_a_look(spec, trial, budget.trials, context):
            continue
        must_run = is_wanted(spec, trial.record) or is_owed_its_end(spec, trial, budget.trials, context)
        if must_run or budget.affords(trial):
            ready.append(trial)

    def turn(trial: RankedTrial) -> tuple[bool, bool, int]:
        return trial.state != "paused", trial.variant not in context.loaded, trial.number

    return min(ready, key=turn, default=None)


def _promoted(spec: Spec, budget: RemainingBudget, context: Context) -> RankedTrial | None:
    if not is_rationed(spec):
        return None
    try:
        return policy.promoted(spec, budget, context)
    except Exception as error:  # no history may make a study unrunnable
        context.warn(f"The pruner auto could not compare the parked trials, so the furthest goes on: {error!r}")
        return max(budget.promotable(), key=lambda trial: trial.progress, default=None)


def decision_points(spec: Spec) -> list[float]:
    """Returns the fractions at which the study's pruner may stop a trial."""
    if spec.sweep.pruner == "none":
        return []
    if spec.sweep.pruner == "auto":
        return rungs_of(spec)
    return spec.sweep.evaluate_at


def decide(
    spec: Spec,
    record: TrialRecord,
    others: Sequence[TrialRecord],
    context: Context,
    untuned_loss: float | None = None,
) -> Stop | None:
    """Judges the trial's latest evaluation, if it is its first at or past a decision point."""
    *_, before, latest = [0.0, 0.0, *(point.progress for point in scored_points(spec, record))]
    at = judged_fraction(decision_points(spec), before, latest)
    if at is None or is_wanted(spec, record):
        return None
    try:
        with on_one_core():
            trial, *ranked_others = rank_trials(spec, [record, *others], context)
            return _decide_at(at, spec, trial, ranked_others, context, is_untuned=_is_untuned(record, untuned_loss))
    except Exception as error:
        pruner = classes.name_of(spec.sweep.pruner)
        context.warn(f"The pruner {pruner} could not judge a trial, which goes on: {error!r}")
        return None


def _decide_at(
    at: float, spec: Spec, trial: RankedTrial, others: Sequence[RankedTrial], context: Context, *, is_untuned: bool
) -> Stop | None:
    budget = RemainingBudget(spec, sorted([*others, trial], key=lambda ranked: ranked.number), context)
    if is_owed_its_end(spec, trial, others, context):
        return None
    if budget.runs_out_for(trial):
        return _end_for_lack_of_budget(trial, budget)
    if spec.sweep.pruner != "auto":
        if is_untuned:
            return None
        return _ask_pruner(at, spec, trial, others, context)
    if not is_rationed(spec):
        return None
    is_spared = is_untuned or _deserves_more(at, trial, others, budget)
    if is_spared and budget.affords(trial):
        return None
    return policy.judge(spec, trial, budget, context)


def _deserves_more(at: float, trial: RankedTrial, others: Sequence[RankedTrial], budget: RemainingBudget) -> bool:
    """Tells whether `auto` lets a trial go on whatever its rank: for its variant's sake, or another objective's."""
    if is_owed_a_look(budget.spec, trial, budget.trials, budget.context):
        return True
    return is_on_front(budget.spec, trial, others, at) and budget.ration_allows(trial)


def _end_for_lack_of_budget(trial: RankedTrial, budget: RemainingBudget) -> Stop:
    reason = f"{trial.describe_latest()}, and the budget does not reach to its next evaluation"
    if trial.held_cost is None and budget.has_complete:
        return Stop("pruned", reason)
    return Stop("complete", f"ended early: {reason}")


def _ask_pruner(
    at: float, spec: Spec, trial: RankedTrial, others: Sequence[RankedTrial], context: Context
) -> Stop | None:
    """Returns the order of a pruner other than `auto`, which compares only the trials of one variant."""
    peers = [other for other in others if other.variant == trial.variant]
    if spec.sweep.pruner not in pruning.OUR_PRUNERS:  # one of Optuna's may have thresholds of the user's
        trial, *peers = as_reported(spec, [ranked.record for ranked in (trial, *peers)])
    if is_on_front(spec, trial, peers, at):
        return None
    return pruning.judge(spec, trial, peers, at, context)


def _is_untuned(trial: TrialRecord, untuned_loss: float | None) -> bool:
    """Tells whether there is nothing to judge yet, as after the one step whose learning rate is 0."""
    if len(trial.history) != 1 or untuned_loss is None:
        return False
    loss = trial.history[0].scores.get("eval_loss")
    return loss is not None and math.isclose(loss, untuned_loss, rel_tol=1e-3)


def crowded_out(spec: Spec, records: Sequence[TrialRecord], context: Context) -> list[TrialRecord]:
    """Returns the parked trials beyond `keep_parked`: those that were beaten by the largest share of their peers."""
    if sum(record.parked for record in records) <= spec.sweep.keep_parked:
        return []
    trials = rank_trials(spec, records, context)
    leader = RemainingBudget(spec, trials, context).leader
    parked = [trial for trial in trials if trial.parked]
    parked.sort(key=lambda trial: (trial is not leader, _share_beaten_by(spec, trial, trials[-MOST_PEERS:])))
    return [trial.record for trial in parked[spec.sweep.keep_parked :]]


def _share_beaten_by(spec: Spec, trial: RankedTrial, peers: Sequence[RankedTrial]) -> float:
    """Returns the share of the peers that were better at the last rung that the trial has passed."""
    rung = max((at for at in rungs_of(spec) if at <= trial.progress + 1e-9), default=0.0)
    cost = trial.standing_at(rung)
    standings = [peer.standing_at(rung) for peer in peers]
    peer_costs = [standing for standing in standings if standing is not None]
    better = sum(cost is None or peer_cost < cost for peer_cost in peer_costs)
    return better / (len(peer_costs) + 1)


def out_of_time(spec: Spec, records: Sequence[TrialRecord], context: Context) -> list[tuple[TrialRecord, Stop]]:
    """Returns the running trials to end now, between their evaluations, for a budget of device time to hold."""
    budget = RemainingBudget(spec, rank_trials(spec, records, context), context)
    return [(trial.record, stop) for trial, stop in stops_for_time(budget).items()]
