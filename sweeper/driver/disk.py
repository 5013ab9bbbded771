"""What stays on disk: the best trials' weights, and the checkpoints of trials that will go on."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from sweeper.protocol.folders import StudyFolder
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import best_of_variants, pareto_front, past_limit, ranked


def keep_weights(folder: StudyFolder, trial: TrialRecord) -> None:
    """Moves a complete trial's chosen weights to their lasting place. Doing it twice does no harm."""
    own = folder.trial(trial.number)
    if trial.state == "complete" and trial.finished and (chosen := own.path / trial.finished["weights"]).exists():
        shutil.rmtree(own.weights, ignore_errors=True)
        chosen.rename(own.weights)


def leftovers(folder: StudyFolder, trials: Iterable[TrialRecord]) -> list[Path]:
    """A complete script keeps its checkpoint folder, which may hold its only weights."""
    paths = []
    for trial in trials:
        own = folder.trial(trial.number)
        if not trial.is_open:
            paths += [*own.snapshots(), *[own.script_checkpoint] * (trial.state != "complete")]
        elif trial.state == "paused" and trial.checkpoint:
            # Another driver may have begun a later attempt.
            kept = {own.path / trial.checkpoint[name] for name in ("path", "weights") if trial.checkpoint[name]}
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
        order = [trial for trial in order if study.of(trial.variant).baseline]
    order.sort(key=lambda trial: bool(past_limit(study, trial)))
    beaten = order[spec.sweep.keep_top if keep is None else keep :]
    if keep is None and spec.sweep.keep_top and (spec.has_variants or spec.sweep.other_metrics):  # for `--prefer`
        others = {trial.number for trial in (*best_of_variants(study, order).values(), *pareto_front(study, order))}
        beaten = [trial for trial in beaten if trial.number not in others]
    if keep is None:  # a complete trial is retried for its weights
        complete = {trial.number for trial in order}
        beaten = [trial for trial in beaten if trial.retry_of not in complete]
    if keep is None and study.confirmation:
        beaten = [trial for trial in beaten if trial.number != study.confirmation["choice"]]
    return [path for trial in beaten if (path := study.folder.trial(trial.number).weights).exists()]


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
