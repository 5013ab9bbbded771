"""What stays on disk: the best trials' weights, and the checkpoints of trials that will go on."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from sweeper.protocol import messages
from sweeper.protocol.folders import StudyFolder, TrialFolder, files_in
from sweeper.protocol.messages import Kept
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import best_of_variants, pareto_front, past_limit, ranked, was_overruled


def keep_weights(study: StudyRecord, trial: TrialRecord) -> None:
    """Moves a complete trial's chosen weights to their lasting place. Doing it twice does no harm."""
    if trial.state != "complete":
        return
    folder = study.folder.trial(trial.number)
    if trial.finished is None:
        _keep_a_scripts_weights(study, trial, folder)
    elif trial.finished.weights and (chosen := folder.path / trial.finished.weights).exists():
        shutil.rmtree(folder.weights, ignore_errors=True)
        chosen.rename(folder.weights)


def _keep_a_scripts_weights(study: StudyRecord, trial: TrialRecord, folder: TrialFolder) -> None:
    """Where a limit ruled out its best evaluation, what the script saved last is not what scored."""
    kept = messages.read(folder.kept.note, Kept)
    if kept is None or not was_overruled(study, trial):
        return
    if not folder.past_limit.exists():
        if not files_in(folder.weights):
            return
        folder.weights.rename(folder.past_limit)
    # A file that came later shows a script that saves after it reports, so that the copy is of an earlier evaluation.
    saves_first = set(files_in(folder.past_limit)) <= set(kept.first_files)
    metric, evaluation = study.settings["sweep"]["metric"], kept.evaluation or {}
    is_chosen = (evaluation.get("progress"), evaluation.get(metric)) == (trial.selected_at, trial.value)
    if saves_first and is_chosen and kept.copy and folder.kept.copy(kept.copy).exists():
        folder.kept.copy(kept.copy).rename(folder.weights)


def leftovers(folder: StudyFolder, trials: Iterable[TrialRecord]) -> list[Path]:
    """A complete script keeps its checkpoint folder, which may hold its only weights."""
    paths = []
    for trial in trials:
        own = folder.trial(trial.number)
        if not trial.is_open:
            paths += [*own.snapshots(), own.kept.path, *[own.script_checkpoint] * (trial.state != "complete")]
        elif trial.state == "paused" and trial.checkpoint:
            # Another driver may have begun a later attempt.
            kept = {own.path / name for name in (trial.checkpoint.path, trial.checkpoint.weights) if name}
            ended = {own.attempt(number).path for number in range(trial.attempts + 1)}
            paths += [path for path in own.snapshots() if path.parent in ended and path not in kept]
    return paths


def size_of(paths: Iterable[Path]) -> int:
    return sum(file.stat().st_size for path in set(paths) for file in path.rglob("*") if file.is_file())


def surplus_weights(study: StudyRecord, trials: Iterable[TrialRecord], keep: int | None = None) -> list[Path]:
    spec = study.spec
    if not spec.kind.keeps_weights:
        return []
    order = ranked(spec, trials)
    if any(limit.is_relative for limit in spec.sweep.limits.values()):  # until it is measured, any trial may yet win
        order = [trial for trial in order if study.variant(trial.variant).baseline]
    order.sort(key=lambda trial: bool(past_limit(study, trial)))
    beaten = order[spec.sweep.keep_top if keep is None else keep :]
    if keep is None and spec.sweep.keep_top and (not spec.is_plain or spec.sweep.other_metrics):  # for `--prefer`
        others = {trial.number for trial in (*best_of_variants(study, order).values(), *pareto_front(study, order))}
        beaten = [trial for trial in beaten if trial.number not in others]
    if keep is None:  # a complete trial is retried for its weights
        complete = {trial.number for trial in order}
        beaten = [trial for trial in beaten if trial.retry_of not in complete]
    if keep is None and study.confirmation:
        beaten = [trial for trial in beaten if trial.number != study.confirmation.choice]
    return [path for trial in beaten if (path := study.folder.trial(trial.number).weights).exists()]


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
