"""What may run although the budget no longer holds all of it."""

from collections.abc import Sequence

from sweeper.search.budget.ledger import ROUNDING, Ledger
from sweeper.search.ranking import RankedTrial
from sweeper.search.trials import Context
from sweeper.spec.limits import breach
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord


def is_wanted(spec: Spec, trial: TrialRecord) -> bool:
    """Tells whether the user asked to see this trial's end. One may be enqueued when the budget is already spent."""
    if spec.sweep.first_is_reference and spec.sweep.start_from[0].items() <= trial.params.items():
        return True
    return not spec.search or trial.retry_of is not None or (trial.enqueued and spec.sweep.budget is not None)


def is_owed_its_end(spec: Spec, trial: RankedTrial, trials: Sequence[RankedTrial], context: Context) -> bool:
    """Tells whether a trial was cut off while it saved the best score, and so gets to that point again.

    That holds until the trial is back where it was cut off, or a complete trial is at least as good.
    """
    ending = next((span.unsaved_end for span in reversed(trial.record.spans) if span.unsaved_end), None)
    if ending is None:
        return False
    if trial.state == "running" and trial.progress - trial.record.may_redo >= ending.progress - ROUNDING:
        return False
    scores = ending.evaluation.scores
    if breach(spec.sweep.limits, scores, context.untuned.get(trial.variant)):
        return False
    cost, _ = spec.objective.rank(scores)
    rivals = [other.held_cost for other in trials if other.state == "complete"]
    return all(rival is None or cost < rival for rival in rivals)


def can_end_early(spec: Spec) -> bool:
    """Tells whether a trial can be completed at one of its evaluations, and win with the best so far."""
    return spec.sweep.select == "best" and spec.sweep.pruner != "none"


def has_room_for_a_trial(spec: Spec, ledger: Ledger, *, weight: float, has_winner: bool, has_complete: bool) -> bool:
    """Tells whether enough is left to start a trial of that weight. Without a winner, a part of one is enough.

    A trial that cannot end early then overspends, so that is done only for the first complete trial.
    """
    if has_winner or (has_complete and not can_end_early(spec)):
        return ledger.has_room(weight)
    least_share = min(spec.sweep.evaluate_at[0], 0.5)
    return ledger.has_room(least_share * weight)
