"""What the budget still allows, once the running trials have had what they were promised."""

import itertools
import math
from collections.abc import Sequence

from sweeper.search.budget.exemptions import can_end_early, has_room_for_a_trial, is_wanted
from sweeper.search.budget.ledger import ROUNDING, Ledger
from sweeper.search.ranking import RankedTrial
from sweeper.search.rungs import rungs_evaluated, rungs_of
from sweeper.search.trials import Context
from sweeper.spec.settings import Spec

# Without a budget, `auto` rations the full trials that it spends beyond the first evaluations.
RATION = 0.195  # for each trial
LEAST_RATION = 3.0  # in all

# While every trial is past a limit:
SHORTEST_TRY = 0.5  # others are tried as long as this share of a trial is left;
MOST_BARRED = 4  # after so many of them, one is run to its end,
AMPLE = 3.0  # if the budget still holds so many full trials.


def is_rationed(spec: Spec) -> bool:
    """Tells whether `auto` decides how far each trial goes.

    It cannot when epochs are searched, since the same fraction is then not the same amount of data.
    """
    return spec.sweep.pruner == "auto" and bool(spec.search) and not {"epochs", "max_steps"} & {*spec.space}


def most_parked(spec: Spec) -> int:
    """Returns how many trials may be parked at one time."""
    if not (is_rationed(spec) and spec.kind.resumes):
        return 0
    return int(min(spec.sweep.keep_parked, spec.most_trials - 1))


class RemainingBudget:
    """Lets nothing start or go on unless it could reach its end, except for the sake of having a winner at all."""

    def __init__(self, spec: Spec, trials: Sequence[RankedTrial], context: Context) -> None:
        self.spec = spec
        self.trials = trials
        self.context = context
        self.rungs = rungs_of(spec)
        self.ledger = Ledger(spec.sweep.budget, [trial.record for trial in trials])
        self.left = self.ledger.left()
        complete = [trial for trial in trials if trial.state == "complete"]
        self.has_complete = bool(complete)
        self.has_winner = any(trial.held_cost is not None for trial in complete)
        self.open = [trial for trial in trials if trial.is_open and context.can_run(trial.variant)]
        self.hopeful = [trial for trial in self.open if not trial.is_barred]
        self.leader = self._find_leader()
        self.promised = {trial: self._promise_to(trial) for trial in trials if trial.state == "running"}

    def may_start(self) -> bool:
        """Tells whether a new trial may start."""
        if len(self.trials) >= self.spec.sweep.trials:
            return False
        return self._cheapest_trial() <= self._unpromised() + ROUNDING or self._may_start_short()

    def most_for_a_new_trial(self) -> float:
        """Returns the most that a new trial's variant may cost."""
        if self._may_start_short():
            return max(self.left, self._cheapest_trial())
        return self._unpromised()

    def affords(self, trial: RankedTrial) -> bool:
        """Tells whether a trial can run to its end, or is the last hope of a winner."""
        return self._fits(trial) or self._is_last_hope(trial)

    def runs_out_for(self, trial: RankedTrial) -> bool:
        """Tells whether the last hope must end at this evaluation. Work that kills undid does not cut it short."""
        if self.has_winner or self.ledger.counts_time or not can_end_early(self.spec):
            return False
        return self._cost_to_next_decision(trial) > self.left + self.ledger.redone + ROUNDING

    def ration_allows(self, trial: RankedTrial) -> bool:
        """Tells whether a trial may go on to its next decision.

        Without a budget, training beyond the first evaluation is rationed, and paced over the study's trials.
        """
        sweep = self.spec.sweep
        if sweep.budget is not None:
            return True
        first_rung = self.rungs[0]
        others = [other for other in self.trials if other is not trial]
        reaches = [other.progress + self.promised.get(other, 0) / other.weight for other in others]
        used = sum(max(reach - first_rung, 0) for reach in reaches)
        ration = max(RATION * sweep.trials, LEAST_RATION)
        by_now = 1 + (ration - 1) * min(1, (len(self.trials) + 1) / sweep.trials)
        return used + 1 - first_rung <= ration and used + self._next_decision(trial) - first_rung <= by_now

    def promotable(self) -> list[RankedTrial]:
        """Returns the parked trials that may be promoted."""
        able = [trial for trial in self.open if trial is self.leader or not trial.is_barred]
        return [trial for trial in able if trial.parked and self.affords(trial)]

    def holds_best_score(self, trial: RankedTrial) -> bool:
        """Tells whether the trial leads with a score that would count if it ended now."""
        return trial is self.leader and self.spec.sweep.select == "best" and trial.held_cost is not None

    def _find_leader(self) -> RankedTrial | None:
        """Returns the open trial to complete: it holds the best score, or there is no winner and it is the furthest."""
        if not is_rationed(self.spec):
            return None
        if self.spec.sweep.select == "best":
            best = self._holder_of_best_score()
            if best is not None:
                return best if best.is_open else None
        if self.has_winner:
            return None
        if self.hopeful:
            return max(self.hopeful, key=lambda trial: (trial.progress, -trial.number))
        if self._completes_a_barred_trial():
            return min(self.open, key=lambda trial: trial.curve[-1].cost, default=None)
        return None

    def _holder_of_best_score(self) -> RankedTrial | None:
        """Returns the open or complete trial with the best score. Of equals, that is a complete one."""
        able = [trial for trial in self.trials if trial.is_open or trial.state == "complete"]
        scored = [trial for trial in able if trial.held_cost is not None]
        return min(scored, key=lambda trial: (trial.held_cost, trial.is_open), default=None)

    def _completes_a_barred_trial(self) -> bool:
        """Tells whether trying others has stopped being of use, so that a trial past a limit is run to its end.

        It shows whether the limit is reached only late, and it wins if the limit is then loosened.
        """
        if self.has_complete:
            return False
        least_share = SHORTEST_TRY if can_end_early(self.spec) else 1.0
        if len(self.trials) >= self.spec.sweep.trials or self.left < least_share * self._cheapest_trial():
            return True
        return len(self.trials) >= MOST_BARRED and self.left >= AMPLE

    def _promise_to(self, trial: RankedTrial) -> float:
        """Returns what a running trial spends until we next decide. Another driver may already have let its go on."""
        is_ours = is_rationed(self.spec) and trial.record.owner == self.context.driver
        if not is_ours or trial is self.leader or is_wanted(self.spec, trial.record):
            return self._cost_to_end(trial)
        return self._cost_to_next_decision(trial)

    def _unpromised(self, but_for: RankedTrial | None = None) -> float:
        promises = [amount for trial, amount in self.promised.items() if trial is not but_for]
        return self.left - math.fsum(promises)

    def _next_decision(self, trial: RankedTrial) -> float:
        """Returns the progress at which the trial is next judged.

        A script is heard only where it reports, which is unknown until one has got that far.
        """
        rung = [*self.rungs, 1.0][rungs_evaluated(self.rungs, trial.record)]
        reports = self.ledger.reports
        if reports and reports[-1] >= rung - ROUNDING:
            return self.ledger.report_after(rung - 2 * ROUNDING)
        stride = max((after - before for before, after in itertools.pairwise([0, *reports])), default=1.0)
        if self.spec.kind.knows_training:
            stride = min(stride, rung)
        return min(1.0, rung + stride)

    def _cheapest_trial(self) -> float:
        """Returns what a whole new trial of the cheapest variant costs."""
        sizes = self.context.sizes
        return min((size.weight for key, size in sizes.items() if key not in self.context.faults), default=1.0)

    def _cost_to_end(self, trial: RankedTrial) -> float:
        return (1 - trial.progress + trial.record.may_redo) * trial.weight

    def _cost_to_next_decision(self, trial: RankedTrial) -> float:
        return (max(self._next_decision(trial) - trial.progress, 0) + trial.record.may_redo) * trial.weight

    def _fits(self, trial: RankedTrial) -> bool:
        return self._cost_to_end(trial) <= self._unpromised(but_for=trial) + ROUNDING

    def _is_last_hope(self, trial: RankedTrial) -> bool:
        if self.has_winner or any(running is not trial for running in self.promised):
            return False
        if any(self._fits(other) for other in self.hopeful if other is not trial):
            return False
        if not self.has_complete:
            return True
        reaches_a_decision = self._cost_to_next_decision(trial) <= self.left + ROUNDING
        return can_end_early(self.spec) and (reaches_a_decision or trial.held_cost is not None)

    def _may_start_short(self) -> bool:
        """Tells whether nothing that has begun can still win, and the budget holds a part of another trial."""
        if self.has_winner or self.promised or any(map(self.affords, self.hopeful)):
            return False
        return has_room_for_a_trial(
            self.spec, self.ledger, weight=self._cheapest_trial(), has_winner=False, has_complete=self.has_complete
        )
