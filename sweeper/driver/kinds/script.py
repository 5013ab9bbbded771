"""Trials that run a user's `command`."""

import json
import re
from typing import Any

from sweeper.driver import crash
from sweeper.driver.attempt import Attempt
from sweeper.driver.crash import Crash
from sweeper.driver.kinds import Outcome, Setup
from sweeper.launchers.devices import Slot
from sweeper.launchers.local import Job
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import PARAMS_VARIABLE, SEED_VARIABLE, TRIAL_DIR_VARIABLE, TRIAL_VARIABLE, Request
from sweeper.protocol.stopping import NEARLY_DONE
from sweeper.search import scheduler
from sweeper.search.trials import selected
from sweeper.spec.loading.rules import PLACEHOLDER
from sweeper.store.records import TrialRecord

NO_OBJECTIVE = "the script exited without reporting"


class ScriptSetup(Setup):
    def request(self, trial: TrialRecord, slot: Slot, measure_baseline: bool) -> Request:
        judged_at = scheduler.decision_points(self.spec)
        return Request(trial.number, trial.params, metric=self.spec.sweep.metric, judged_at=judged_at)

    def job(self, trial: TrialRecord, folder: AttemptFolder) -> Job:
        folder.trial.weights.mkdir(exist_ok=True)
        number, own = str(trial.number), str(folder.trial.weights)
        values = {"trial": number, "trial_dir": own} | trial.params
        command = [_filled(argument, values) for argument in self.spec.command or ()]
        seed = self.spec.seed if trial.seed is None else trial.seed
        variables = {PARAMS_VARIABLE: json.dumps(trial.params), SEED_VARIABLE: str(seed)}
        return Job(folder, command, self.workdir, variables | {TRIAL_VARIABLE: number, TRIAL_DIR_VARIABLE: own})

    def diagnose(self, attempt: Attempt, kernel_killed: bool) -> Crash:
        return crash.of_script(attempt.folder, attempt.worker, kernel_killed)

    def out_of_memory(self, trial: TrialRecord) -> Outcome:
        return "oom", "ran out of memory.\n  Narrow the search, or make the script accumulate gradients."

    def clean_exit(self, attempt: Attempt) -> Outcome | None:
        trial, metric = attempt.trial, self.spec.sweep.metric
        if crash.exit_status(attempt.worker) != 0:
            return None
        if (attempt.decision.pause or attempt.worker.notice.exists()) and trial.progress < NEARLY_DONE:
            return "paused", None
        if selected(self.spec, trial) is not None:
            return "complete", None
        names = sorted({name for point in trial.history for name in point} - {"progress"})
        said = f"It reported: {', '.join(names)}." if names else f"Call sweeper.report_metrics(1.0, {metric}=...)."
        return "failed", f"{NO_OBJECTIVE} {metric}. {said}\n  Log: {attempt.folder.trial.log()}"


def _filled(argument: str, params: dict[str, Any]) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[2]
        value = params[match[1]]
        return value if isinstance(value, str) else json.dumps(value)

    return re.sub(PLACEHOLDER.pattern + r"|\{(\{[A-Za-z_][\w.-]*\})\}", replace, argument)
