"""Names a study's winner by a metric that the search did not aim at. It goes by the evaluations whose weights count."""

from collections.abc import Sequence

from sweeper.errors import InputError, suggest
from sweeper.results.alternatives import direction_in
from sweeper.results.confirmation import trials_text
from sweeper.spec.metrics import Objective
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord
from sweeper.store.studies import StudyReader
from sweeper.store.views import contenders, scores_of


def objective_by(spec: Spec, trials: Sequence[TrialRecord], metric: str) -> Objective:
    stored = dict.fromkeys(name for trial in trials for name, score in scores_of(trial).items() if score is not None)
    if metric in spec.measures and metric not in stored:
        raise InputError(f"No trial has a score for {metric}. From stored answers, sweeper score computes one.")
    if metric not in stored:
        raise InputError(f"No trial has a score for {metric}. {suggest(metric, stored)}")
    direction = direction_in(spec, metric)
    if direction is None:
        raise InputError(f"Is a higher or a lower {metric} better? Give it a direction in the spec.")
    return Objective(metric, direction)


def ranked_by(reader: StudyReader, trials: Sequence[TrialRecord], objective: Objective) -> list[TrialRecord]:
    """Returns the complete trials within the limits that have that score, best first."""
    study = reader.study
    metric = objective.metric
    scored = [trial for trial in contenders(study, trials) if scores_of(trial).get(metric) is not None]
    if not scored:
        raise InputError(f"No complete trial within the limits has a score for {metric}.")
    if study.spec.is_per_token(metric) and not study.spec.train.task.has_head:
        variants = {trial.variant for trial in scored}
        if len({tuple(reader.eval_set(variant).targets) for variant in variants} - {()}) > 1:
            raise InputError(
                f"{metric} is per token, and the variants cut the eval set into different tokens. "
                "Use bits_per_byte, or a metric on generated text."
            )
    return sorted(scored, key=lambda trial: objective.rank(scores_of(trial)))


def warnings(
    reader: StudyReader, trials: Sequence[TrialRecord], order: Sequence[TrialRecord], metric: str
) -> list[str]:
    study = reader.study
    aim = study.spec.sweep.metric
    lines = [
        f"The search aimed at {aim}, and not at {metric}. It drew, stopped and kept trials by {aim}, so a search for "
        f"{metric} may find a better one."
    ]
    ranked = {trial.number for trial in order}
    if unscored := [trial.number for trial in contenders(study, trials) if trial.number not in ranked]:
        lines.append(f"There is no {metric} for {trials_text(unscored)}.")
    return lines
