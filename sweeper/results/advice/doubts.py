"""Finds reasons why the winner should not be trusted, or should not have won."""

import math
from collections.abc import Sequence

from sweeper.protocol.stopping import NEARLY_DONE
from sweeper.results.pairing import untuned_score
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import past_limit, scores_of
from sweeper.wording import score_text

NOTICEABLE = 0.01  # of a score
LESS_LIKELY = 0.1  # a rise in the loss per token: this share of it, and at least this much


def about(study: StudyRecord, argument: str, trials: Sequence[TrialRecord], winner: TrialRecord) -> list[str]:
    """Returns each doubt with what to do about it. `argument` names the study in a command."""
    doubts = [
        _worse_than_untuned(study, winner),
        _chosen_answers_less_likely(study, argument, winner),
        _reward_may_be_gamed(study, argument),
        _pruned_trial_was_better(study, argument, trials, winner),
        _script_ended_early(study, argument, winner),
    ]
    return [doubt for doubt in doubts if doubt]


def is_close(trial: TrialRecord, winner: TrialRecord) -> bool:
    """Tells whether the two scores differ too little to notice."""
    return math.isclose(trial.value or 0.0, winner.value or 0.0, rel_tol=NOTICEABLE)


def _worse_than_untuned(study: StudyRecord, winner: TrialRecord) -> str | None:
    objective = study.spec.objective
    tuned = winner.value or 0.0
    untuned = untuned_score(study, winner, study.spec.sweep.metric)
    if untuned is None or not objective.better(untuned, tuned):
        return None
    return (
        f"The winner is worse than the untuned model: {objective.metric} {score_text(tuned)} against "
        f"{score_text(untuned)}. Check the targets with sweeper data, and search lower learning rates."
    )


def _chosen_answers_less_likely(study: StudyRecord, argument: str, winner: TrialRecord) -> str | None:
    if not study.spec.train.task.needs_reference:
        return None
    baseline = study.variant(winner.variant).baseline or {}
    before = baseline.get("eval_loss")
    after = scores_of(winner).get("eval_loss")
    if before and after and after - before > LESS_LIKELY * max(before, 1):
        return (
            "The winner's chosen answers became much less likely than under the untuned model: eval_loss "
            f"{score_text(after)} against {score_text(before)}. It may win only by pushing the rejected ones down "
            f"further. Read its answers with sweeper samples {argument}, and try a lower learning rate or another beta."
        )
    return None


def _reward_may_be_gamed(study: StudyRecord, argument: str) -> str | None:
    if not study.spec.train.task.learns_from_rewards:
        return None
    return f"A model can earn a reward in ways that nobody meant. Read what the winner says: sweeper samples {argument}"


def _pruned_trial_was_better(
    study: StudyRecord, argument: str, trials: Sequence[TrialRecord], winner: TrialRecord
) -> str | None:
    objective = study.spec.objective
    best = _best_pruned(study, trials)
    if best is None or best.value is None:
        return None
    if not objective.better(best.value, winner.value or 0.0) or is_close(best, winner):
        return None
    return (
        f"Trial {best.number} had a better {objective.metric} than the winner when it was pruned: "
        f"{score_text(best.value)}. To run it to its end: {_retry_command(argument, best)}"
    )


def _best_pruned(study: StudyRecord, trials: Sequence[TrialRecord]) -> TrialRecord | None:
    """Returns the best of the pruned trials that are within the limits and have not been retried."""
    objective = study.spec.objective
    retried = {trial.retry_of for trial in trials}
    pruned = [trial for trial in trials if trial.state == "pruned" and trial.number not in retried]
    within_limits = [trial for trial in pruned if not past_limit(study, trial)]
    return min(within_limits, key=lambda trial: objective.cost(trial.value or 0.0), default=None)


def _script_ended_early(study: StudyRecord, argument: str, winner: TrialRecord) -> str | None:
    if study.spec.kind.knows_training or winner.reason is not None or winner.progress >= NEARLY_DONE:
        return None
    return (
        f"The winner ended early: its script exited at {winner.progress:.0%}. Unless it meant to, run it again: "
        f"{_retry_command(argument, winner)}"
    )


def _retry_command(argument: str, trial: TrialRecord) -> str:
    return f"sweeper retry {argument} {trial.number} && sweeper resume {argument}"
