"""Copies a script's best weights within the study's limits as it reports, since the script knows nothing of limits."""

import dataclasses
import math
import shutil
import uuid
from collections.abc import Mapping

from sweeper.protocol import messages
from sweeper.protocol.folders import TrialFolder, files_in
from sweeper.protocol.messages import Evaluation, Kept, Selection
from sweeper.spec.limits import Limit, breach
from sweeper.spec.metrics import Objective


def keep_if_best(trial: TrialFolder, report: Evaluation, metric: str, selection: Selection) -> None:
    """Copies the trial's weights if this report is its best so far within the limits."""
    objective = Objective(metric, selection.direction)
    limits = {name: Limit(**bounds) for name, bounds in selection.limits.items()}
    evaluation = _evaluation_of(report, metric)
    if metric not in evaluation:
        return
    kept = _read_or_start_note(trial)
    if breach(limits, evaluation, None) or report.progress >= 1:
        return
    if _replaces(kept, evaluation, objective):
        _copy_weights(trial, kept, evaluation)


def _evaluation_of(report: Evaluation, metric: str) -> dict[str, float]:
    """Returns a report's progress and its finite scores, with the ranked metric under the study's name for it."""
    evaluation = {name: value for name, value in report.metrics.items() if math.isfinite(value)}
    evaluation["progress"] = report.progress
    if metric not in evaluation and f"eval_{metric}" in evaluation:  # as a Trainer names it
        evaluation[metric] = evaluation[f"eval_{metric}"]
    return evaluation


def _read_or_start_note(trial: TrialFolder) -> Kept:
    kept = messages.read(trial.kept.note, Kept)
    if kept is None:
        kept = Kept(first_files=files_in(trial.weights))
        trial.kept.path.mkdir(exist_ok=True)
        messages.write(trial.kept.note, kept)
    return kept


def _replaces(kept: Kept, evaluation: Mapping[str, float], objective: Objective) -> bool:
    if kept.evaluation is None:
        return True
    is_repeated = evaluation["progress"] <= kept.evaluation["progress"]  # after a kill: the driver forgets it too
    return is_repeated or objective.rank(evaluation) < objective.rank(kept.evaluation)


def _copy_weights(trial: TrialFolder, kept: Kept, evaluation: dict[str, float]) -> None:
    """Makes a new copy. The note names it only once it is whole, and earlier ones are removed only then."""
    name = uuid.uuid4().hex
    shutil.copytree(trial.weights, trial.kept.copy(name))
    messages.write(trial.kept.note, dataclasses.replace(kept, copy=name, evaluation=evaluation))
    for other in trial.kept.path.glob("*/"):
        if other.name != name:
            shutil.rmtree(other, ignore_errors=True)
