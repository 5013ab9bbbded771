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
    """Swaps in the kept copy where a limit ruled out the best evaluation: what was saved last is not what scored."""
    kept = messages.read(folder.kept.note, Kept)
    if kept is None or not was_overruled(study, trial):
        return
    if not folder.past_limit.exists():
        if not files_in(folder.weights):
            return
        folder.weights.rename(folder.past_limit)
    # A file that came later shows a script that saves after it reports, so that the copy is of an earlier evaluation.
    saves_first = set(files_in(folder.past_limit)) <= set(kept.first_files)
    if saves_first and _is_of_selected(study, trial, kept) and kept.copy and folder.kept.copy(kept.copy).exists():
        folder.kept.copy(kept.copy).rename(folder.weights)


def _is_of_selected(study: StudyRecord, trial: TrialRecord, kept: Kept) -> bool:
    """Tells whether the copy was made at the evaluation that gave the trial its score."""
    evaluation = kept.evaluation or {}
    metric = study.settings["sweep"]["metric"]
    return evaluation.get("progress") == trial.selected_at and evaluation.get(metric) == trial.value


def leftovers(folder: StudyFolder, trials: Iterable[TrialRecord]) -> list[Path]:
    """Returns the checkpoints and candidate weights that these trials no longer need."""
    paths = []
    for trial in trials:
        trial_folder = folder.trial(trial.number)
        if not trial.is_open:
            paths += [*trial_folder.snapshots(), trial_folder.kept.path]
            if trial.state != "complete":  # a complete script's checkpoint folder may hold its only weights
                paths.append(trial_folder.script_checkpoint)
        elif trial.state == "paused":
            paths += _outdated_snapshots(trial_folder, trial)
    return paths


def _outdated_snapshots(folder: TrialFolder, trial: TrialRecord) -> list[Path]:
    """Returns what a paused trial has saved besides its last checkpoint and the weights that this refers to."""
    if trial.checkpoint is None:
        return []
    needed = {folder.path / name for name in (trial.checkpoint.path, trial.checkpoint.weights) if name}
    # Another driver may have begun a later attempt.
    ended = {folder.attempt(number).path for number in range(trial.attempts + 1)}
    return [path for path in folder.snapshots() if path.parent in ended and path not in needed]


def size_of(paths: Iterable[Path]) -> int:
    return sum(file.stat().st_size for path in set(paths) for file in path.rglob("*") if file.is_file())


def surplus_weights(study: StudyRecord, trials: Iterable[TrialRecord], keep: int | None = None) -> list[Path]:
    """Returns the weights of all but the best `keep` trials, or by default of all that the study has no use for."""
    if not study.spec.kind.keeps_weights:
        return []
    order = _best_first(study, trials)
    if keep is None:
        spared = _spared(study, order)
        beaten = [trial for trial in order[study.spec.sweep.keep_top :] if trial.number not in spared]
    else:
        beaten = order[keep:]
    paths = [study.folder.trial(trial.number).weights for trial in beaten]
    return [path for path in paths if path.exists()]


def _best_first(study: StudyRecord, trials: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Returns the complete trials whose rank is settled. Those within the limits come first."""
    spec = study.spec
    order = ranked(spec, trials)
    if any(limit.is_relative for limit in spec.sweep.limits.values()):  # until it is measured, any trial may yet win
        order = [trial for trial in order if study.variant(trial.variant).baseline]
    return sorted(order, key=lambda trial: bool(past_limit(study, trial)))


def _spared(study: StudyRecord, order: list[TrialRecord]) -> set[int]:
    """Returns the numbers of the trials that keep their weights even if they are not among the best."""
    spec = study.spec
    complete = {trial.number for trial in order}
    spared = {trial.number for trial in order if trial.retry_of in complete}  # such a retry is made for its weights
    if spec.sweep.keep_top and (not spec.is_plain or spec.sweep.other_metrics):  # for `--prefer`
        preferable = [*best_of_variants(study, order).values(), *pareto_front(study, order)]
        spared.update(trial.number for trial in preferable)
    if study.confirmation:
        spared.add(study.confirmation.choice)
    return spared


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)


def weights_in_use(folder: StudyFolder, winner: TrialRecord, trials: list[TrialRecord]) -> Path | None:
    """Returns the winner's weights, or where those are gone, those of its first retry that has any."""
    retries = [trial for trial in trials if trial.retry_of == winner.number]
    for trial in (winner, *retries):
        weights = folder.trial(trial.number).weights
        if weights.exists():
            return weights
    return None


def unused_tokens(study: StudyRecord) -> list[Path]:
    """Returns the folders of prepared data that no variant and no metric reads."""
    used = {study.eval_rows}
    for variant in study.variants:
        used.add(variant.data)
        used.update(variant.loss_sets.get(metric) for metric in study.spec.metrics)
    return [path for path in study.folder.data.glob("*/") if path.name not in used]


def remove_study_files(folder: StudyFolder) -> None:
    """Removes what the study wrote, and then its folder unless something else is in it."""
    for path in folder.own_paths():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    if not any(folder.path.iterdir()):
        folder.path.rmdir()
