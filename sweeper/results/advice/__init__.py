"""Gives reasons to doubt the winner, and signs that a better recipe lies outside what was searched."""

from collections.abc import Sequence

from sweeper.results.advice import doubts, edges, learning_curve
from sweeper.store.records import StudyRecord, TrialRecord


def about(
    study: StudyRecord, argument: str, trials: Sequence[TrialRecord], winner: TrialRecord, tied: Sequence[int]
) -> list[str]:
    """Returns the advice on a study, which `argument` names in a command.

    Where the winner is in doubt, nothing is inferred from its hyperparameters.
    """
    if reasons := doubts.about(study, argument, trials, winner):
        return reasons
    complete = [trial for trial in trials if trial.state == "complete"]
    as_good = [trial for trial in complete if trial.number in tied or doubts.is_close(trial, winner)]
    return edges.about(study, argument, trials, winner, as_good) + learning_curve.about(study, argument, winner)
