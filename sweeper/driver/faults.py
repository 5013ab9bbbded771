"""When failures show that a variant, or the whole run, would fare no better if it went on."""

from collections.abc import Iterable

from sweeper.driver.endings import Halt, HaltCause
from sweeper.spec.settings import Spec
from sweeper.spec.variants import PLAIN_KEY
from sweeper.store.records import TrialRecord

MOST_FAILURES = 3  # in a row
MOST_WITHOUT_PROGRESS = 20  # such trials cost nothing, so a budget would never end them


def may_blame_its_variant(trial: TrialRecord) -> bool:
    """Tells whether a trial's failure counts against its variant. With no other to go on, it counts against the run."""
    return trial.variant != PLAIN_KEY and trial.state in ("failed", "oom")


def blames_the_compiler(trial: TrialRecord) -> bool:
    """Tells whether a trial crashed with compiled layers, and has not failed without them too."""
    return trial.crashed_compiled and trial.state != "failed"


def shows_a_broken_variant(spec: Spec, trial: TrialRecord, trials: Iterable[TrialRecord]) -> bool:
    """Tells whether a trial that has just ended shows that its whole variant cannot run. `trials` includes it."""
    if not may_blame_its_variant(trial):
        return False
    of_variant = [other for other in trials if other.variant == trial.variant]
    ended = [other for other in of_variant if not other.is_open]
    if _latest_all_failed(ended):
        return True
    if any(other.history for other in of_variant):
        return False
    cannot_load = spec.kind.knows_training and (trial.state == "oom" or not trial.started)
    errors = [other.error for other in ended if other.error]
    return cannot_load or len(errors) > 1


def _latest_all_failed(ended: Iterable[TrialRecord]) -> bool:
    in_order = sorted(ended, key=lambda trial: trial.spans[-1].end if trial.spans else 0.0)
    return [trial.state for trial in in_order[-MOST_FAILURES:]] == ["failed"] * MOST_FAILURES


class Streaks:
    """Counts this run's trials that ended badly in a row. Each method returns a `Halt` once there are too many."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.failures = 0
        self.without_progress = 0

    def count_progress(self, trial: TrialRecord, *, has_budget: bool) -> Halt | None:
        if trial.progress:
            self.without_progress = 0
        elif not trial.is_open and not may_blame_its_variant(trial):
            self.without_progress += 1
        if self.without_progress >= MOST_WITHOUT_PROGRESS and has_budget:
            sentence = f"Halted: {MOST_WITHOUT_PROGRESS} trials in a row ended with no progress."
            return Halt(HaltCause.NO_PROGRESS, sentence)
        return None

    def count_failure(self, trial: TrialRecord) -> Halt | None:
        cannot_load = trial.state == "oom" and not trial.started and self.spec.kind.knows_training
        if trial.state == "failed" or cannot_load:
            self.failures += 1
            if self.failures >= MOST_FAILURES:
                sentence = f"Halted: {MOST_FAILURES} trials in a row failed. Trial {trial.number}: {trial.error}"
                return Halt(HaltCause.TRIALS_FAIL, sentence)
        elif not trial.is_open:
            self.failures = 0
        return None
