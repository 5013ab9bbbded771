"""What defines a study's score cannot change. Until a trial has one, it may still be corrected."""

from collections.abc import Sequence
from typing import Any

from sweeper.driver import disk
from sweeper.driver.attempt import with_objective
from sweeper.driver.kinds.script import NO_OBJECTIVE
from sweeper.errors import InputError
from sweeper.protocol.messages import State
from sweeper.search.trials import selected
from sweeper.spec.identity import differences, identity_of, section_differences
from sweeper.spec.settings import Spec
from sweeper.store import leases
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.studies import StudyChange, StudyReader

_ONLY_THE_MEASURE = {"sweep.metric", "sweep.direction", "sweep.select"}


class IdentityChanged(InputError):
    def __init__(self, message: str, names: list[str]) -> None:
        super().__init__(message)
        self.names = names


def refuse_changes(stored: StudyRecord, spec: Spec, commit: str | None, digest: str | None) -> None:
    changes = differences(stored.identity, identity_of(spec, commit, digest))
    if changes:
        lines = dict.fromkeys([*changes, *section_differences(stored.spec, spec)])
        if any("+" in str(each) for each in (digest, stored.identity.get("the data's content"))):
            lines["(After the + in the data's content come the adapter's weights.)"] = None
        raise IdentityChanged(
            f"This would change what defines the score of {stored.name}, so its trials could not be compared:\n  "
            + "\n  ".join(lines)
            + "\nChange it back, or start another study with --set study=NAME.",
            [change.partition(": ")[0] for change in changes],
        )


def may_correct(reader: StudyReader, spec: Spec) -> bool:
    """Never at the cost of a checkpoint, nor under a driver's feet."""
    stored, trials = reader.study.spec, reader.trials()
    has_work = any(
        trial.value is not None or (trial.is_open and (trial.checkpoint or selected(stored, trial))) for trial in trials
    )
    same_names = not trials or (set(stored.search) == set(spec.search) and stored.has_variants == spec.has_variants)
    return same_names and not has_work and not leases.living(reader.drivers(), reader.now())


def start_again(change: StudyChange, changed: Sequence[str]) -> str:
    """Once the study has its new settings. Returns what to tell."""
    spec, trials, scored = change.study.spec, change.trials(), 0
    for trial in trials:
        history = [with_objective(point, spec.sweep.metric, trial.history) for point in trial.history]
        ran_through = set(changed) <= _ONLY_THE_MEASURE and (trial.error or "").startswith(NO_OBJECTIVE)
        if ran_through and (point := selected(spec, TrialRecord(trial.number, trial.params, history=history))):
            trial.state, trial.value, trial.selected_at = "complete", point[spec.sweep.metric], point["progress"]
            trial.history, trial.reason, trial.error, scored = history, None, None, scored + 1
        else:
            disk.remove([change.study.folder.trial(trial.number).script_checkpoint])
            state: State = "stopped" if trial.stop_requested else "waiting"
            kept: dict[str, Any] = {"retry_of": trial.retry_of, "attempts": trial.attempts, "spans": trial.spans}
            kept |= {"variant": trial.variant, "weight": change.study.weight_of(trial.variant)}
            trials[trial.number] = TrialRecord(trial.number, trial.params, state, **kept)
    change.study.baseline = None
    change.replace_trials(trials)
    rescued = f" {scored} had reported {spec.sweep.metric} and are complete." * bool(scored)
    return f"No trial has a score yet, so the study takes the new {', '.join(changed)}.{rescued}"
