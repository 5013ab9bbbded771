"""Completes a trial's request with what only the driver knows: of the other trials, and of the work ahead."""

import dataclasses
from collections.abc import Sequence

from sweeper.driver.attempt import Attempt
from sweeper.driver.faults import blames_the_compiler
from sweeper.driver.kinds import Setup
from sweeper.launchers.devices import Slot
from sweeper.protocol.messages import Request
from sweeper.search.budget import work_ahead
from sweeper.store.records import StudyRecord, TrialRecord


class Requests:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.baseline_attempts: dict[str, Attempt] = {}  # by variant, the attempt that measures its untuned model

    def takes_on_baseline(self, attempt: Attempt, study: StudyRecord, running: Sequence[Attempt]) -> bool:
        """Decides whether an attempt that is about to start scores its variant's untuned model first."""
        spec = self.setup.spec
        trial = attempt.trial
        if study.parent is not None or trial.checkpoint or not study.variant(trial.variant).lacks_baseline(spec):
            return False
        # A trial chooses its weights by the limits, so it cannot wait for another to measure what they start from.
        needs_it_itself = any(limit.is_relative for limit in spec.sweep.limits.values())
        if not needs_it_itself and self.baseline_attempts.get(trial.variant) in running:
            return False
        self.baseline_attempts[trial.variant] = attempt
        return True

    def for_attempt(
        self,
        attempt: Attempt,
        slot: Slot,
        *,
        study: StudyRecord,
        trials: Sequence[TrialRecord],
        running: Sequence[Attempt],
        trials_at_once: int,
    ) -> Request:
        request = self.setup.request(attempt.trial, slot, self.takes_on_baseline(attempt, study, running))
        trials_ahead, seconds_left = work_ahead(study, trials)
        if seconds_left is not None:
            seconds_left /= sum(other.device_count for other in self.setup.slots)
        return dataclasses.replace(
            request,
            untuned=dict(attempt.untuned or {}),
            trials_ahead=trials_ahead / trials_at_once if request.stay else 0.0,
            most_seconds=seconds_left,
            may_compile=not any(map(blames_the_compiler, trials)),
        )
