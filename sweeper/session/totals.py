"""Keeps a study's totals, of trials and of budget, and tells the user when they leave nothing to do."""

from sweeper.search.budget import is_finished
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord, TrialRecord

_SUGGESTED_MORE_TRIALS = 8


def set_totals(study: StudyRecord, spec: Spec, trials: int | None, budget: float | str | None) -> None:
    """Sets the totals from the flags, or the spec. An earlier flag holds until the spec's own value changes."""
    before = study.spec.sweep
    sweep = spec.sweep
    if trials is not None or (study.trials_from == "flag" and before.trials == sweep.trials):
        study.trials = trials or study.trials
        study.trials_from = "flag"
    else:
        study.trials = sweep.trials
        study.trials_from = "spec" if "trials" in sweep.model_fields_set else "default"
    if budget is not None or before.budget != sweep.budget:
        study.budget = budget or sweep.budget


def about_totals(study: StudyRecord, trials: list[TrialRecord], is_new_space: bool) -> str | None:
    """Returns a sentence on why fewer trials will run than the user may expect, if that is so."""
    count = len(trials)
    more = f"--trials {count + _SUGGESTED_MORE_TRIALS}"
    if study.budget is not None:
        if is_finished(study, trials) and count < study.target:
            return "The budget is spent. To go on, give a larger total with --budget."
        if count >= study.asked:
            return f"The study has all its trials. To spend more of its budget, add {more}."
        return None
    if study.spec.search and study.target < study.trials:
        return (
            f"The search space has only {study.target - study.spare} points, so {study.target} trials will run in all."
        )
    if is_new_space and count >= study.trials:
        return f"The search space has changed, but the study has all its trials. To try it, add {more}."
    return None
