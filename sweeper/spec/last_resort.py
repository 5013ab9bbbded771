"""What a study without a winner may start, once its budget no longer holds a whole trial."""

from sweeper.spec.settings import Spec


def can_end_early(spec: Spec) -> bool:
    """Whether a trial can be completed at one of its evaluations, and win with the best so far."""
    return spec.sweep.select == "best" and spec.sweep.pruner != "none"


def least_share(spec: Spec, has_winner: bool, has_complete: bool) -> float:
    """The share of a trial that the budget must still hold for a new one to start.

    A trial that cannot end early overspends, so that is done only for the first complete trial.
    """
    if has_winner or (has_complete and not can_end_early(spec)):
        return 1.0
    return min(spec.sweep.evaluate_at[0], 0.5)
