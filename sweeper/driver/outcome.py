"""What becomes of a trial once its attempt is over."""

from pathlib import Path

from sweeper.driver import crash
from sweeper.driver.attempt import Attempt
from sweeper.driver.crash import Crash
from sweeper.driver.kinds import Outcome, Setup
from sweeper.protocol.messages import State
from sweeper.protocol.stopping import NEARLY_DONE
from sweeper.search.endings import ENDING
from sweeper.search.trials import selected
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord
from sweeper.wording import duration_text, score_text

# Without a checkpoint between them. Whatever kills a trial that often will go on doing so.
MOST_KILLS, MOST_KILLS_AT_ONE_POINT = 100, 10
DISK_FULL = "the disk is full"
SCORER_FAILED, SCORER_CHANGED = "it waits for its scorer to be mended", "it waits to be rescored"


def conclude(setup: Setup, attempt: Attempt, kernel_killed: bool = False, orphaned: bool = False) -> None:
    trial, decision = attempt.trial, attempt.decision
    has_saved = setup.has_saved(attempt)
    state, reason = _outcome(setup, attempt, has_saved, kernel_killed, orphaned)
    was_told = "leaving" in trial.spans[-1] or (decision.stop_at is not None and state in ("pruned", "diverged"))
    if not (setup.spec.kind.knows_training or was_told or state == "complete") and (
        trial.progress or state == "paused"
    ):
        trial.cut_at.append(trial.progress)
    if state == "paused" and has_saved and decision.park and not trial.stop_requested:
        trial.parked, trial.parked_at = True, trial.progress
    elif state == "paused":
        _note_ending(attempt)
    _settle(attempt, state, reason)


def _note_ending(attempt: Attempt) -> None:
    """Tells the search of an attempt that was cut off when only its saving was left."""
    trial = attempt.trial
    evaluation = selected(attempt.spec, trial, attempt.untuned)
    if evaluation and (attempt.is_completing or trial.history[-1]["progress"] >= NEARLY_DONE):
        reached = trial.history[-1]["progress"]
        trial.spans[-1][ENDING] = {"progress": reached, "evaluation": dict(evaluation)}


def _settle(attempt: Attempt, state: State, reason: str | None) -> None:
    trial = attempt.trial
    trial.state, trial.reason = state, reason
    if trial.state == "paused" and trial.stop_requested:
        trial.state, trial.reason = "stopped", "stopped on request"
    if trial.state == "paused":
        attempt.rewind()
    elif trial.state in ("complete", "pruned") and (evaluation := selected(attempt.spec, trial, attempt.untuned)):
        # After rescoring or a change of limits, the best evaluation may be one whose weights are long gone.
        kept = (point for point in trial.history if point["progress"] == (trial.finished or {}).get("selected_at"))
        evaluation = next(kept, evaluation)
        trial.value, trial.selected_at = evaluation[attempt.spec.sweep.metric], evaluation["progress"]
    if trial.state in ("failed", "oom", "diverged"):
        trial.error = trial.reason
    attempt.changed = True


def set_aside(attempt: Attempt, reason: str, log: Path) -> None:
    """For what is no fault of the trial's."""
    _settle(attempt, "paused", f"{reason}: {crash.tail(log, 1)}")


def _outcome(setup: Setup, attempt: Attempt, has_saved: bool, kernel_killed: bool, orphaned: bool) -> Outcome:
    trial, decision = attempt.trial, attempt.decision
    finished = trial.finished or {"outcome": None}
    if finished["outcome"] == "complete" and decision.state != "diverged":
        return "complete", decision.reason if decision.state == "complete" else None
    # An order to park or to complete holds only once the trial's program has saved and ended well.
    is_unsaved = attempt.is_completing or (decision.park and not has_saved)
    if decision.state and not is_unsaved:
        return decision.state, decision.reason
    if finished["outcome"] == "diverged":
        return "diverged", finished["reason"]
    if finished["outcome"] is not None:
        return "paused", None
    if clean := setup.clean_exit(attempt):
        return clean
    if crash.disk_is_full(attempt.folder.path):
        return "paused", DISK_FULL
    cause = setup.diagnose(attempt, kernel_killed)
    if cause.kind == "killed" and (orphaned or decision.pause):
        return "paused", "its driver was lost" if orphaned else None
    return _of_crash(setup, attempt.trial, cause)


def _of_crash(setup: Setup, trial: TrialRecord, cause: Crash) -> Outcome:
    log = f"\n  Log: {cause.log}"
    if cause.kind == "disk":
        return "paused", DISK_FULL
    if cause.kind.startswith("scorer"):
        return "paused", f"{SCORER_FAILED if cause.kind == 'scorer_failed' else SCORER_CHANGED}\n{cause.message}"
    if cause.kind == "checkpoint":
        trial.checkpoint = None
        return "paused", f"starts over: {cause.message}"
    # A model that has trained did fit. If it no longer loads, something else holds the memory, and may let go.
    if cause.kind == "memory" and not (trial.checkpoint and trial.started is None):
        state, reason = setup.out_of_memory(trial)
        return state, f"{reason}\n  Cause: {cause.message.splitlines()[0]}{log}" if state == "oom" else reason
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
    if (trial.reason or "").startswith((SCORER_FAILED, SCORER_CHANGED)):  # the run's last words tell the rest
        return f"Trial {trial.number} paused at {trial.progress:.0%}: {str(trial.reason).splitlines()[0]}"
    if trial.state == "oom":
        return f"Trial {trial.number} {trial.reason}"
    return f"Trial {trial.number} {'parked' if trial.parked else trial.state}" + (
        f": {trial.reason}" if trial.reason else f" at {trial.progress:.0%}"
    )
