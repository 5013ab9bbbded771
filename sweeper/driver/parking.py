"""Whether parking is worth what it costs, and what becomes of trials that will not go on."""

import shutil
import statistics
from collections.abc import Collection

from sweeper.protocol.folders import StudyFolder
from sweeper.search.trials import selected
from sweeper.sizing.estimate import checkpoint_bytes
from sweeper.spec.limits import Untuned
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord

# Saving, starting again and loading may always take so long, or else this share of a full trial's time.
ALWAYS_CHEAP_SECONDS = 30.0
MOST_SHARE = 0.1
SPARE_CHECKPOINTS = 4  # the disk must still hold this many, for the trials that run


def why_not(folder: StudyFolder, trials: Collection[TrialRecord]) -> str | None:
    """Returns why no trial should be parked now, by what this study's own checkpoints and starts have cost so far."""
    seconds = _seconds_to_park_and_promote(trials)
    trained = sum(trial.progress + trial.lost_progress for trial in trials)
    if seconds > ALWAYS_CHEAP_SECONDS and seconds * trained > MOST_SHARE * sum(trial.seconds for trial in trials):
        return "saving and starting again takes over a tenth of a trial's time"
    if SPARE_CHECKPOINTS * _largest_checkpoint_bytes(trials) > shutil.disk_usage(folder.path).free:
        return f"the disk has no room for {SPARE_CHECKPOINTS} more checkpoints"
    return None


def _seconds_to_park_and_promote(trials: Collection[TrialRecord]) -> float:
    saves = []
    starts = []
    for trial in trials:
        if trial.checkpoint and trial.checkpoint.cost:
            saves.append(trial.checkpoint.cost)
        if trial.spans and trial.spans[-1].ready is not None:
            starts.append(trial.spans[-1].ready - trial.spans[-1].start)
    save_and_load = 2 * statistics.median(saves or [0])
    return save_and_load + statistics.median(starts or [0])


def _largest_checkpoint_bytes(trials: Collection[TrialRecord]) -> float:
    sizes = [checkpoint_bytes(trial.started.trainable_parameters) for trial in trials if trial.started]
    sizes += [trial.checkpoint.size for trial in trials if trial.checkpoint and trial.checkpoint.size]
    return max(sizes, default=0)


def prune(spec: Spec, trial: TrialRecord, why: str, untuned: Untuned) -> None:
    """Ends a trial that is not running, with the score that it has so far."""
    trial.reason = f"{trial.reason}; {why}" if trial.parked else why
    trial.state = "pruned"
    trial.parked = False
    if evaluation := selected(spec, trial, untuned):
        trial.value = evaluation.scores[spec.sweep.metric]
        trial.selected_at = evaluation.progress
