"""Keeps what defines a study's score from changing. Until a trial has a score, it may still be corrected."""

from collections.abc import Sequence

from sweeper.driver import disk
from sweeper.driver.attempt import Attempt, with_objective
from sweeper.driver.kinds.script import lacked_only_the_objective
from sweeper.errors import InputError
from sweeper.protocol.history import HistoryPoint
from sweeper.search.trials import selected
from sweeper.spec.identity import changed_names, differences, identity_of, section_differences
from sweeper.spec.settings import Spec
from sweeper.store import leases
from sweeper.store.records import StudyRecord, TrialRecord, VariantRecord
from sweeper.store.studies import StudyChange, StudyReader

_ONLY_THE_MEASURE = {"sweep.metric", "sweep.direction", "sweep.select"}


class IdentityChanged(InputError):
    """Says that the spec differs from the stored study in `names`, which define its score."""

    def __init__(self, message: str, names: list[str]) -> None:
        super().__init__(message)
        self.names = names


def refuse_changes(stored: StudyRecord | VariantRecord, spec: Spec, commit: str | None, digest: str | None) -> None:
    """Raises `IdentityChanged` if these settings, model commit and data digest are not the stored ones."""
    identity = identity_of(spec, commit, digest)
    if changes := differences(stored.identity, identity):
        lines = dict.fromkeys([*changes, *section_differences(stored.spec, spec)])
        if any("+" in str(content) for content in (digest, stored.identity.get("the data's content"))):
            lines["(After the + in the data's content come the adapter's weights.)"] = None
        raise IdentityChanged(
            f"This would change what defines the score of {stored.spec.study}, so its trials could not be compared:\n  "
            + "\n  ".join(lines)
            + "\nChange it back, or start another study with --set study=NAME.",
            changed_names(stored.identity, identity),
        )


def may_correct(reader: StudyReader, spec: Spec) -> bool:
    """Tells whether the study may take a new identity: never at the cost of any work, nor while a driver runs."""
    stored = reader.study.spec
    trials = reader.trials()
    if trials and (set(stored.search) != set(spec.search) or stored.is_plain != spec.is_plain):
        return False
    if any(_has_work(stored, trial) for trial in trials):
        return False
    return not leases.living(reader.drivers(), reader.now())


def _has_work(spec: Spec, trial: TrialRecord) -> bool:
    """Tells whether the trial has a score, or will go on from a checkpoint or an evaluation."""
    if trial.value is not None:
        return True
    return trial.is_open and bool(trial.checkpoint or selected(spec, trial))


def start_again(change: StudyChange, changed: Sequence[str]) -> str:
    """Makes the trials of a study that has just taken new settings wait again. Returns what to tell."""
    study = change.study
    trials = change.trials()
    rescued = 0
    for trial in trials:
        if set(changed) <= _ONLY_THE_MEASURE and _completed_by_new_measure(study, trial):
            rescued += 1
        else:
            disk.remove([study.folder.trial(trial.number).script_checkpoint])
            trials[trial.number] = _anew(study, trial)
    study.plain_variant.baseline = None
    change.replace_trials(trials)
    line = f"No trial has a score yet, so the study takes the new {', '.join(changed)}."
    if rescued:
        line += f" {rescued} had reported {study.spec.sweep.metric} and are complete."
    return line


def _completed_by_new_measure(study: StudyRecord, trial: TrialRecord) -> bool:
    """Completes a script's trial that ran to its end and had reported the new metric. Returns whether it did."""
    spec = study.spec
    if spec.kind.knows_training or not lacked_only_the_objective(Attempt(spec, study.folder, trial)):
        return False
    metric = spec.sweep.metric
    history = [
        HistoryPoint(point.progress, with_objective(point.scores, metric, trial.history)) for point in trial.history
    ]
    evaluation = selected(spec, TrialRecord(trial.number, trial.params, history=history))
    if evaluation is None:
        return False
    trial.state = "complete"
    trial.value = evaluation.scores[metric]
    trial.selected_at = evaluation.progress
    trial.history = history
    trial.reason = None
    trial.error = None
    return True


def _anew(study: StudyRecord, trial: TrialRecord) -> TrialRecord:
    """Returns the trial without its results. The time that it has spent still counts."""
    return TrialRecord(
        trial.number,
        trial.params,
        state="stopped" if trial.stop_requested else "waiting",
        retry_of=trial.retry_of,
        attempts=trial.attempts,
        spans=trial.spans,
        variant=trial.variant,
        weight=study.weight_of(trial.variant, trial.params),
    )
