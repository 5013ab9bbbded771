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

ALWAYS_CHEAP_SECONDS, MOST_SHARE = 30.0, 0.1  # of a full trial's time, for saving, starting again and loading
SPARE_CHECKPOINTS = 4  # the disk must still hold this many, for the trials that run


def why_not(spec: Spec, folder: StudyFolder, trials: Collection[TrialRecord]) -> str | None:
    """By what this study's own checkpoints and starts have cost so far."""
    checkpoints = [trial.checkpoint for trial in trials if trial.checkpoint]
    saves = [checkpoint.cost for checkpoint in checkpoints if checkpoint.cost]
    last_spans = [trial.spans[-1] for trial in trials if trial.spans]
    starts = [span.ready - span.start for span in last_spans if span.ready is not None]
    seconds = 2 * statistics.median(saves or [0]) + statistics.median(starts or [0])
    trained = sum(trial.progress + trial.lost_progress for trial in trials)
    if seconds > ALWAYS_CHEAP_SECONDS and seconds * trained > MOST_SHARE * sum(trial.seconds for trial in trials):
        return "saving and starting again takes over a tenth of a trial's time"
    sizes = [checkpoint_bytes(trial.started.trainable_parameters) for trial in trials if trial.started]
    sizes += [checkpoint.size for checkpoint in checkpoints if checkpoint.size]
    if SPARE_CHECKPOINTS * max(sizes, default=0) > shutil.disk_usage(folder.path).free:
        return f"the disk has no room for {SPARE_CHECKPOINTS} more checkpoints"
    return None


def prune(spec: Spec, trial: TrialRecord, why: str, untuned: Untuned) -> None:
    trial.reason = f"{trial.reason}; {why}" if trial.parked else why
    trial.state, trial.parked = "pruned", False
    if evaluation := selected(spec, trial, untuned):
        trial.value = evaluation.scores[spec.sweep.metric]
        trial.selected_at = evaluation.progress
