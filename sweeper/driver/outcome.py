"""What becomes of a trial once its attempt is over."""

from dataclasses import replace
from pathlib import Path

from sweeper.driver import crash
from sweeper.driver.attempt import Attempt
from sweeper.driver.crash import Crash
from sweeper.driver.endings import ON_REQUEST, Cause, Ending
from sweeper.driver.kinds import Setup
from sweeper.protocol.history import HistoryPoint
from sweeper.protocol.spans import UnsavedEnd
from sweeper.protocol.stopping import NEARLY_DONE
from sweeper.search.trials import selected
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord
from sweeper.wording import duration_text, score_text

# Without a checkpoint between them. Whatever kills a trial that often will go on doing so.
MOST_KILLS = 100
MOST_KILLS_AT_ONE_POINT = 10

_DISK_FULL = Ending("paused", Cause.DISK_FULL, "the disk is full")
_PAUSED = Ending("paused", Cause.INTERRUPTED)


def conclude(setup: Setup, attempt: Attempt, kernel_killed: bool = False, orphaned: bool = False) -> None:
    """Finds out how the attempt ended, and records that in it and in its trial."""
    trial = attempt.trial
    has_saved = setup.has_saved(attempt)
    ending = _by_its_own_word(attempt, has_saved) or setup.clean_exit(attempt)
    if ending is None:
        ending = _by_what_it_left(setup, attempt, kernel_killed, orphaned)
    if not setup.spec.kind.knows_training and _was_cut_off(attempt, ending):
        trial.cut_at.append(trial.progress)
    if ending.state == "paused":
        if has_saved and attempt.decision.park and not trial.stop_requested:
            trial.parked = True
            trial.parked_at = trial.progress
        else:
            _note_unsaved_end(attempt)
    _settle(attempt, ending)


def set_aside(attempt: Attempt, slot_label: str, log: Path) -> None:
    """Pauses a trial whose worker never started, which is no fault of the trial's."""
    sentence = f"its worker did not start on {slot_label}: {crash.tail(log, 1)}"
    _settle(attempt, Ending("paused", Cause.WORKER_DID_NOT_START, sentence))


def _was_cut_off(attempt: Attempt, ending: Ending) -> bool:
    """Tells whether a script may have trained beyond its last report."""
    if ending.state == "complete" or attempt.trial.spans[-1].leaving is not None:
        return False
    if attempt.decision.stop_at is not None and ending.state in ("pruned", "diverged"):
        return False
    return bool(attempt.trial.progress) or ending.state == "paused"


def _note_unsaved_end(attempt: Attempt) -> None:
    """Tells the search of an attempt that was cut off when only its saving was left."""
    trial = attempt.trial
    evaluation = selected(attempt.spec, trial, attempt.untuned)
    if evaluation is None:
        return
    reached = trial.history[-1].progress
    if attempt.is_completing or reached >= NEARLY_DONE:
        trial.spans[-1].unsaved_end = UnsavedEnd(reached, evaluation)


def _settle(attempt: Attempt, ending: Ending) -> None:
    trial = attempt.trial
    if ending.state == "paused" and trial.stop_requested:
        ending = Ending("stopped", Cause.STOP_REQUESTED, ON_REQUEST)
    attempt.ending = ending
    trial.state = ending.state
    trial.reason = ending.reason
    if trial.state == "paused":
        attempt.rewind()
    elif trial.state in ("complete", "pruned") and (evaluation := _counted_evaluation(attempt)):
        trial.value = evaluation.scores[attempt.spec.sweep.metric]
        trial.selected_at = evaluation.progress
    if trial.state in ("failed", "oom", "diverged"):
        trial.error = trial.reason
    attempt.changed = True


def _counted_evaluation(attempt: Attempt) -> HistoryPoint | None:
    """Returns the evaluation of the kept weights. After rescoring or new limits, the best one's may be long gone."""
    trial = attempt.trial
    best = selected(attempt.spec, trial, attempt.untuned)
    if best is None or trial.finished is None:
        return best
    return next((point for point in trial.history if point.progress == trial.finished.selected_at), best)


def _by_its_own_word(attempt: Attempt, has_saved: bool) -> Ending | None:
    """Returns the ending that the trial reported or the driver ordered, if there is one."""
    finished = attempt.trial.finished
    decision = attempt.decision
    if decision.state == "diverged":
        return Ending("diverged", Cause.DIVERGED, decision.reason)
    if finished and finished.outcome == "complete":
        return attempt.completion()
    # An order to park or to complete holds only once the trial's program has saved and ended well.
    is_unsaved = attempt.is_completing or (decision.park and not has_saved)
    if decision.state and not is_unsaved:
        return Ending(decision.state, Cause.ORDERED, decision.reason)
    if finished is None:
        return None
    if finished.outcome == "diverged":
        return Ending("diverged", Cause.DIVERGED, finished.reason)
    return _PAUSED


def _by_what_it_left(setup: Setup, attempt: Attempt, kernel_killed: bool, orphaned: bool) -> Ending:
    if crash.disk_is_full(attempt.folder.path):
        return _DISK_FULL
    diagnosis = setup.diagnose(attempt, kernel_killed)
    if diagnosis.kind == "killed" and orphaned:
        return Ending("paused", Cause.INTERRUPTED, "its driver was lost")
    if diagnosis.kind == "killed" and attempt.decision.pause:
        return _PAUSED
    trial = attempt.trial
    first_line = diagnosis.message.partition("\n")[0]
    if trial.spans[-1].most_neighbours and diagnosis.may_come_from_a_neighbour:
        return Ending("paused", Cause.CROWDED, f"goes on with fewer trials on its GPU, after: {first_line}")
    if diagnosis.kind == "error" and attempt.folder.compiling.exists():
        trial.crashed_compiled = True
        return Ending("paused", Cause.CRASHED_COMPILED, f"goes on uncompiled, after: {first_line}")
    return _of_crash(setup, trial, diagnosis)


def _of_crash(setup: Setup, trial: TrialRecord, diagnosis: Crash) -> Ending:
    message = diagnosis.message
    match diagnosis.kind:
        case "disk":
            return _DISK_FULL
        case "scorer_failed":
            return Ending("paused", Cause.SCORER_FAILED, "it waits for its scorer to be fixed", account=message)
        case "scorer_changed":
            return Ending("paused", Cause.SCORER_CHANGED, "it waits to be rescored", account=message)
        case "checkpoint":
            trial.checkpoint = None
            return Ending("paused", Cause.CHECKPOINT_LOST, f"starts over: {message}")
        case "error":
            return Ending("failed", Cause.CRASHED, f"{message}\n  Log: {diagnosis.log}")
        # A model that has trained did fit. If it no longer loads, something else holds the memory, and may let go.
        case "memory" if not (trial.checkpoint and trial.started is None):
            return _of_memory(setup, trial, diagnosis)
    return _of_kill(trial, diagnosis)


def _of_memory(setup: Setup, trial: TrialRecord, diagnosis: Crash) -> Ending:
    ending = setup.out_of_memory(trial)
    if ending.state != "oom":
        return ending
    first_line = diagnosis.message.splitlines()[0]
    return replace(ending, sentence=f"{ending.sentence}\n  Cause: {first_line}\n  Log: {diagnosis.log}")


def _of_kill(trial: TrialRecord, diagnosis: Crash) -> Ending:
    trial.kills += 1
    trial.killed_at = [*trial.killed_at, trial.progress][-MOST_KILLS_AT_ONE_POINT:]
    if trial.kills >= MOST_KILLS or trial.killed_at.count(trial.progress) == MOST_KILLS_AT_ONE_POINT:
        sentence = f"killed {trial.kills} times without getting further; the last time, {diagnosis.message}"
        return Ending("failed", Cause.KILLED, f"{sentence}\n  Log: {diagnosis.log}")
    return Ending("paused", Cause.KILLED, diagnosis.message)


def ending_line(spec: Spec, trial: TrialRecord, ending: Ending | None) -> str:
    """Returns the line that tells how a trial ended. One that was pruned while it did not run has no `ending`."""
    if trial.state == "complete":
        line = f"Trial {trial.number} complete: {spec.sweep.metric} {score_text(trial.value)}"
        line += f" in {duration_text(trial.seconds)}"
        return f"{line}; {trial.reason}" if trial.reason else line
    if ending and ending.cause in (Cause.SCORER_FAILED, Cause.SCORER_CHANGED):  # the run's last words tell the rest
        return f"Trial {trial.number} paused at {trial.progress:.0%}: {ending.sentence}"
    if trial.state == "oom":
        return f"Trial {trial.number} {trial.reason}"
    state = "parked" if trial.parked else trial.state
    if trial.reason:
        return f"Trial {trial.number} {state}: {trial.reason}"
    return f"Trial {trial.number} {state} at {trial.progress:.0%}"
