"""What becomes of a trial once its attempt is over."""

from sweeper.driver import crash, out_of_memory
from sweeper.driver.attempt import Attempt
from sweeper.driver.crash import Crash
from sweeper.protocol.messages import State
from sweeper.protocol.stopping import NEARLY_DONE
from sweeper.search.trials import selected
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord
from sweeper.wording import duration_text, score_text

# Without a checkpoint between them. Whatever kills a trial that often will go on doing so.
MOST_KILLS, MOST_KILLS_AT_ONE_POINT = 100, 10
DISK_FULL = "the disk is full"
NO_OBJECTIVE = "the script exited without reporting"


def conclude(attempt: Attempt, longest: int, kernel_killed: bool = False, orphaned: bool = False) -> None:
    _settle(attempt, *_outcome(attempt, longest, kernel_killed, orphaned))


def _settle(attempt: Attempt, state: State, reason: str | None) -> None:
    trial = attempt.trial
    trial.state, trial.reason = state, reason
    if trial.state == "paused" and trial.stop_requested:
        trial.state, trial.reason = "stopped", "stopped on request"
    if trial.state == "paused":
        attempt.rewind()
    elif trial.state in ("complete", "pruned") and (evaluation := selected(attempt.spec, trial)):
        trial.value, trial.selected_at = evaluation[attempt.spec.sweep.metric], evaluation["progress"]
    if trial.state in ("failed", "oom", "diverged"):
        trial.error = trial.reason
    attempt.changed = True


def set_aside(attempt: Attempt, reason: str) -> None:
    """For what is no fault of the trial's."""
    said = crash.tail(attempt.folder.trial.log() if attempt.spec.command else attempt.folder.launcher_log, 1)
    _settle(attempt, "paused", f"{reason}: {said}")


def _outcome(attempt: Attempt, longest: int, kernel_killed: bool, orphaned: bool) -> tuple[State, str | None]:
    trial, decision, spec = attempt.trial, attempt.decision, attempt.spec
    finished = trial.finished or {"outcome": None}
    if finished["outcome"] == "complete" and decision.state != "diverged":
        return "complete", decision.reason if decision.state == "complete" else None
    if decision.state is not None and (decision.state != "complete" or spec.command):  # else its weights are unsaved
        return decision.state, decision.reason
    if finished["outcome"] == "diverged":
        return "diverged", finished["reason"]
    if finished["outcome"] is not None:
        return "paused", None
    if spec.command and crash.exit_status(attempt.worker) == 0:
        was_signalled = decision.pause or attempt.worker.notice.exists()
        return ("paused", None) if was_signalled and trial.progress < NEARLY_DONE else _of_clean_exit(attempt)
    cause = crash.diagnose(attempt.folder, attempt.worker, spec.command is not None, kernel_killed)
    if cause.kind == "killed" and (orphaned or decision.pause):
        return "paused", "its driver was lost" if orphaned else None
    return _of_crash(attempt, cause, longest)


def _of_clean_exit(attempt: Attempt) -> tuple[State, str | None]:
    trial, metric = attempt.trial, attempt.spec.sweep.metric
    if selected(attempt.spec, trial) is not None:
        return "complete", None
    names = sorted({name for point in trial.history for name in point} - {"progress"})
    said = f"It reported: {', '.join(names)}." if names else f"Call sweeper.report_metrics(1.0, {metric}=...)."
    return "failed", f"{NO_OBJECTIVE} {metric}. {said}\n  Log: {attempt.folder.trial.log()}"


def _of_crash(attempt: Attempt, cause: Crash, longest: int) -> tuple[State, str]:
    trial, log = attempt.trial, f"\n  Log: {cause.log}"
    if cause.kind == "disk":
        return "paused", DISK_FULL
    if cause.kind == "checkpoint":
        trial.checkpoint = None
        return "paused", f"starts over: {cause.message}"
    if cause.kind == "memory":
        if smaller := out_of_memory.shrink(attempt.spec, trial):
            return "paused", f"ran out of memory; going on with {smaller}"
        return (
            "oom",
            f"{out_of_memory.advice(attempt.spec, trial, longest)}\n  Cause: {cause.message.splitlines()[0]}{log}",
        )
    if cause.kind == "error":
        return "failed", cause.message + log
    trial.kills += 1
    trial.killed_at = [*trial.killed_at, trial.progress][-MOST_KILLS_AT_ONE_POINT:]
    if trial.kills >= MOST_KILLS or trial.killed_at.count(trial.progress) == MOST_KILLS_AT_ONE_POINT:
        return "failed", f"killed {trial.kills} times without getting further; the last time, {cause.message}{log}"
    return "paused", cause.message


def ending_line(spec: Spec, trial: TrialRecord) -> str:
    if trial.state == "complete":
        score = f"{spec.sweep.metric} {score_text(trial.value)} in {duration_text(trial.seconds)}"
        return f"Trial {trial.number} complete: {score}" + (f"; {trial.reason}" if trial.reason else "")
    if trial.state == "oom":
        return f"Trial {trial.number} {trial.reason}"
    return f"Trial {trial.number} {trial.state}" + (
        f": {trial.reason}" if trial.reason else f" at {trial.progress:.0%}"
    )
