"""Reads from the winner's learning curve whether it trained too long, or not long enough."""

import shlex
from collections.abc import Sequence

from sweeper.results.advice.doubts import NOTICEABLE
from sweeper.results.pairing import untuned_score
from sweeper.search.trials import curve
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.wording import score_text, value_text

MARKED = 0.05  # of a score
LATE_SHARE = 1 / 3  # of all its gain: most trials gain far less in their second half

Curve = Sequence[tuple[float, float]]  # the progress and the objective's cost at each evaluation


def about(study: StudyRecord, argument: str, winner: TrialRecord) -> list[str]:
    """Returns one line or none. `argument` names the study in a command."""
    points = curve(study.spec, winner)
    if len(points) < 2:
        return []
    if line := _overfitted(study.spec, points):
        return [line]
    line = _still_improving(study, winner, points)
    if line is None:
        return []
    if _has_fixed_epochs(study.spec):
        line += f" For a new study that trains longer: {_command_to_train_longer(study, argument)}"
    return [line]


def _overfitted(spec: Spec, points: Curve) -> str | None:
    objective = spec.objective
    _, last = points[-1]
    best_at, best = min(points, key=lambda point: point[1])
    if last - best <= NOTICEABLE * abs(best):
        return None
    then = score_text(objective.score(best))
    later = score_text(objective.score(last))
    return f"The winner overfitted: {objective.metric} was {then} at {best_at:.0%} and {later} later."


def _still_improving(study: StudyRecord, winner: TrialRecord, points: Curve) -> str | None:
    objective = study.spec.objective
    _, start = points[0]
    untuned = untuned_score(study, winner, study.spec.sweep.metric)
    if untuned is not None:
        start = objective.cost(untuned)
    end, last = points[-1]
    halfway = next(cost for progress, cost in points if progress >= end / 2)
    if halfway - last <= max(MARKED * abs(last), LATE_SHARE * (start - last)):
        return None
    change = f"{score_text(objective.score(halfway))} to {score_text(objective.score(last))}"
    return f"The winner was still improving at its end ({change})."


def _has_fixed_epochs(spec: Spec) -> bool:
    """Tells whether `train.epochs` alone decides how long every trial trains."""
    is_length_searched = "epochs" in spec.space or "max_steps" in spec.space
    return spec.kind.knows_training and not is_length_searched and not spec.train.max_steps


def _command_to_train_longer(study: StudyRecord, argument: str) -> str:
    new_name = shlex.quote(f"study={study.name[:70]}-longer")
    epochs = value_text(2 * study.spec.train.epochs)
    return f"sweeper resume {argument} --set {new_name} --set train.epochs={epochs}"
