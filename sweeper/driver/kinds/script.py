"""Trials that run a user's `command`."""

import json
import re
import time
from typing import Any

from sweeper.driver import crash, disk
from sweeper.driver.attempt import Attempt
from sweeper.driver.crash import Crash
from sweeper.driver.endings import Cause, Ending
from sweeper.driver.kinds import Setup
from sweeper.launchers.devices import Slot
from sweeper.launchers.local import Job
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import (
    CHECKPOINT_DIR_VARIABLE,
    PARAMS_VARIABLE,
    SEED_VARIABLE,
    TRIAL_DIR_VARIABLE,
    TRIAL_VARIABLE,
    Checkpoint,
    Request,
    Selection,
)
from sweeper.protocol.stopping import NEARLY_DONE
from sweeper.search import scheduler
from sweeper.search.trials import selected
from sweeper.spec.loading.rules import PLACEHOLDER
from sweeper.store.records import TrialRecord

NEXT_REPORT_SECONDS = 30.0  # how long a pause waits for a resumable script to report, and so to hear of it


class ScriptSetup(Setup):
    def request(self, trial: TrialRecord, slot: Slot, measure_baseline: bool) -> Request:
        judged_at = scheduler.decision_points(self.spec)
        return Request(
            trial.number,
            trial.params,
            metric=self.spec.sweep.metric,
            judged_at=judged_at,
            resumable=self.spec.resumable,
            selection=self.selection(),
        )

    def selection(self) -> Selection | None:
        """Returns what a script's end of the protocol needs to keep a copy of its best weights within the limits."""
        sweep = self.spec.sweep
        if not sweep.limits or sweep.select != "best":
            return None
        return Selection.from_json(sweep.model_dump(mode="json", include={"direction", "limits"}))

    def job(self, trial: TrialRecord, folder: AttemptFolder) -> Job:
        folder.trial.weights.mkdir(exist_ok=True)
        saved = folder.trial.script_checkpoint
        if not self.spec.resumable:
            disk.remove([saved, folder.trial.kept.path])
        saved.mkdir(exist_ok=True)
        trial_dir = str(folder.trial.weights)
        values = {"trial": str(trial.number), "trial_dir": trial_dir} | trial.params
        command = [_filled(argument, values) for argument in self.spec.command or ()]
        seed = self.spec.seed if trial.seed is None else trial.seed
        variables = {
            PARAMS_VARIABLE: json.dumps(trial.params),
            SEED_VARIABLE: str(seed),
            CHECKPOINT_DIR_VARIABLE: str(saved),
            TRIAL_VARIABLE: str(trial.number),
            TRIAL_DIR_VARIABLE: trial_dir,
        }
        return Job(folder, command, self.workdir, variables)

    def diagnose(self, attempt: Attempt, kernel_killed: bool) -> Crash:
        return crash.of_script(attempt.folder, attempt.worker, kernel_killed)

    def out_of_memory(self, trial: TrialRecord) -> Ending:
        advice = "Narrow the search, or make the script accumulate gradients."
        return Ending("oom", Cause.OUT_OF_MEMORY, f"ran out of memory.\n  {advice}")

    def has_saved(self, attempt: Attempt) -> bool:
        trial = attempt.trial
        span = trial.spans[-1]
        if span.leaving is None or trial.progress >= NEARLY_DONE or crash.exit_status(attempt.worker) != 0:
            return False
        saved = attempt.folder.trial.script_checkpoint
        checkpoint = Checkpoint(saved.name, trial.progress, cost=max(0, span.end - span.leaving))
        attempt.on_checkpoint(checkpoint, size=disk.size_of([saved]))
        return True

    def will_save(self, attempt: Attempt) -> bool:
        is_told = attempt.is_completing and attempt.has_heard_its_end
        if is_told or attempt.trial.progress >= 1:  # it is saving its result
            return True
        waited = time.monotonic() - (attempt.paused_at or 0)
        return self.spec.resumable and (attempt.trial.spans[-1].leaving is not None or waited < NEXT_REPORT_SECONDS)

    def clean_exit(self, attempt: Attempt) -> Ending | None:
        trial = attempt.trial
        if crash.exit_status(attempt.worker) != 0:
            return None
        is_done = trial.progress >= NEARLY_DONE or (attempt.is_completing and attempt.has_heard_its_end)
        if (attempt.decision.pause or attempt.worker.notice.exists()) and not is_done:
            return Ending("paused", Cause.INTERRUPTED)
        if selected(self.spec, trial) is not None:
            return attempt.completion()
        return self.without_objective(attempt)

    def without_objective(self, attempt: Attempt) -> Ending:
        """Returns the ending of a script that exited in order, but never reported the study's metric."""
        metric = self.spec.sweep.metric
        names = sorted({name for point in attempt.trial.history for name in point.scores})
        if names:
            hint = f"It reported: {', '.join(names)}."
        else:
            hint = f"Call sweeper.report_metrics(1.0, {metric}=...)."
        sentence = f"the script exited without reporting {metric}. {hint}\n  Log: {attempt.folder.trial.log()}"
        return Ending("failed", Cause.NO_OBJECTIVE, sentence)


def lacked_only_the_objective(attempt: Attempt) -> bool:
    """Tells from a stored trial and its last attempt's folder whether its cause was `Cause.NO_OBJECTIVE`.

    A script that exits with 0 fails in no other way, unless the driver had already failed it for stalling.
    """
    has_failed_by_itself = attempt.trial.state == "failed" and attempt.decision.state != "failed"
    return has_failed_by_itself and crash.exit_status(attempt.worker) == 0


def _filled(argument: str, params: dict[str, Any]) -> str:
    """Returns an argument of the command with each `{name}` replaced by its value, and each `{{name}}` by `{name}`."""

    def replace(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[2]
        value = params[match[1]]
        return value if isinstance(value, str) else json.dumps(value)

    return re.sub(PLACEHOLDER.pattern + r"|\{(\{[A-Za-z_][\w.-]*\})\}", replace, argument)
