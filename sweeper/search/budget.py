"""What the budget still allows, once the running trials have had what they were promised."""

import math
from collections.abc import Sequence

from sweeper.protocol.messages import OPEN_STATES
from sweeper.search.auto.curves import rungs_of, rungs_passed
from sweeper.search.limits import is_barred
from sweeper.search.trials import Context, Past, curve, held_cost, is_wanted
from sweeper.spec.budget import ROUNDING, Ledger
from sweeper.spec.last_resort import can_end_early, least_share
from sweeper.spec.settings import Spec

# Without a budget: the full trials that `auto` spends beyond the first evaluations, for each trial and in all.
RATION, LEAST_RATION = 0.195, 3.0
# While every trial is past a limit, others are tried as long as this share of a trial is left. After so many of them,
# one is run to its end, if the budget still holds so many full trials.
SHORTEST_TRY, MOST_BARRED, AMPLE = 0.5, 4, 3.0


def is_rationed(spec: Spec) -> bool:
    """With epochs searched, the same fraction is not the same amount of data."""
    return spec.sweep.pruner == "auto" and bool(spec.search) and not {"epochs", "max_steps"} & {*spec.space}


def most_parked(spec: Spec) -> int:
    return int(min(spec.sweep.keep_parked, spec.most_trials - 1)) if is_rationed(spec) and spec.kind.resumes else 0


class Purse:
    """Nothing starts or goes on unless it could reach its end, except for the sake of having a winner at all.

    It takes the trials as `limits.within_limits` has marked them.
    """

    def __init__(self, spec: Spec, trials: Sequence[Past], context: Context) -> None:
        self.spec, self.trials, self.context, self.rungs = spec, trials, context, rungs_of(spec)
        self.ledger = Ledger(spec.sweep.budget, trials)
        self.left = self.ledger.left()
        complete = [trial for trial in trials if trial.state == "complete"]
        self.has_complete = bool(complete)
        self.has_winner = any(held_cost(spec, trial) is not None for trial in complete)
        self.open = [trial for trial in trials if trial.state in OPEN_STATES and context.can_run(trial.variant)]
        self.hopeful = [trial for trial in self.open if not is_barred(spec, trial)]
        self.leader = self._leader() if is_rationed(spec) else None
        self.promised = {id(trial): self._promised(trial) for trial in trials if trial.state == "running"}

    def _leader(self) -> Past | None:
        """The open trial to complete: it holds the best score, or there is no winner and it is the furthest."""
        if self.spec.sweep.select == "best":
            able = (trial for trial in self.trials if trial.state in ("complete", *OPEN_STATES))
            scores = [(cost, trial) for trial in able if (cost := held_cost(self.spec, trial)) is not None]
            if scores:
                best = min(scores, key=lambda pair: (pair[0], pair[1].state != "complete"))[1]
                return best if best.state != "complete" else None
        if self.has_winner:
            return None
        if self.hopeful:
            return max(self.hopeful, key=lambda trial: (trial.progress, -trial.number))
        if self._completes_a_barred_trial():
            return min(self.open, key=lambda trial: curve(self.spec, trial)[-1][1], default=None)
        return None

    def _completes_a_barred_trial(self) -> bool:
        """One trial is run to its end though it is past a limit, when trying others has stopped being of use.

        It shows whether the limit is reached only late, and it wins if the limit is then loosened.
        """
        if self.has_complete:
            return False
        least = SHORTEST_TRY if can_end_early(self.spec) else 1.0
        if len(self.trials) >= self.spec.sweep.trials or self.left < least * self._to_end(None):
            return True
        return len(self.trials) >= MOST_BARRED and self.left >= AMPLE

    def _promised(self, trial: Past) -> float:
        """Up to the evaluation at which we next decide. Another driver may already have let its trial go on."""
        is_ours = is_rationed(self.spec) and trial.owner == self.context.driver
        if not is_ours or trial is self.leader or is_wanted(self.spec, trial):
            return self._to_end(trial)
        return self._to_next_decision(trial)

    def _next_decision(self, trial: Past) -> float:
        """A script is heard only where it reports, which is unknown until one has got that far."""
        rung = [*self.rungs, 1.0][rungs_passed(self.rungs, trial.history[-1].progress if trial.history else 0)]
        reports = self.ledger.reports
        if reports and reports[-1] >= rung - ROUNDING:
            return self.ledger.report_after(rung - 2 * ROUNDING)
        stride = max(b - a for a, b in zip([0, *reports], reports, strict=False)) if reports else 1.0
        return min(1.0, rung + (min(stride, rung) if self.spec.kind.knows_training else stride))

    def _to_end(self, trial: Past | None) -> float:
        """For a new trial, that of the cheapest variant."""
        if trial is None:
            sizes = self.context.sizes
            return min((size.weight for key, size in sizes.items() if key not in self.context.faults), default=1.0)
        return (1 - trial.progress + trial.may_redo) * trial.weight

    def _to_next_decision(self, trial: Past) -> float:
        return (max(self._next_decision(trial) - trial.progress, 0) + trial.may_redo) * trial.weight

    @property
    def for_a_new_trial(self) -> float:
        """The most that a new trial's variant may cost."""
        if self._may_start_short():
            return max(self.left, self._to_end(None))
        return self.left - math.fsum(self.promised.values())

    def _fits(self, trial: Past | None) -> bool:
        others = [amount for key, amount in self.promised.items() if key != id(trial)]
        return self._to_end(trial) <= self.left - math.fsum(others) + ROUNDING

    def affords(self, trial: Past) -> bool:
        """Whether a trial can run to its end, or is the last hope of a winner."""
        return self._fits(trial) or self._is_last_hope(trial)

    def _is_last_hope(self, trial: Past) -> bool:
        if self.has_winner or any(key != id(trial) for key in self.promised):
            return False
        if any(other is not trial and self._fits(other) for other in self.hopeful):
            return False
        if not self.has_complete:
            return True
        reaches_a_decision = self._to_next_decision(trial) <= self.left + ROUNDING
        return can_end_early(self.spec) and (reaches_a_decision or held_cost(self.spec, trial) is not None)

    def runs_out_for(self, trial: Past) -> bool:
        """Whether the last hope must end at this evaluation. Work that kills undid does not cut it short."""
        if self.has_winner or self.ledger.counts_time or not can_end_early(self.spec):
            return False
        return self._to_next_decision(trial) > self.left + self.ledger.redone + ROUNDING

    def may_start(self) -> bool:
        return len(self.trials) < self.spec.sweep.trials and (self._fits(None) or self._may_start_short())

    def _may_start_short(self) -> bool:
        """Whether nothing that has begun can still win, and the budget holds a part of another trial."""
        if self.has_winner or self.promised or any(map(self.affords, self.hopeful)):
            return False
        share = least_share(self.spec, self.has_winner, self.has_complete)
        return self.ledger.has_room(share * self._to_end(None))

    def parked(self) -> list[Past]:
        """The parked trials that may be promoted."""
        able = [trial for trial in self.open if trial is self.leader or not is_barred(self.spec, trial)]
        return [trial for trial in able if trial.parked and self.affords(trial)]

    def allows(self, trial: Past) -> bool:
        """Without a budget, training beyond the first evaluation is rationed, and paced over the study's trials."""
        sweep = self.spec.sweep
        if sweep.budget is not None:
            return True
        first, others = self.rungs[0], [other for other in self.trials if other is not trial]
        used = sum(max(other.progress + self.promised.get(id(other), 0) / other.weight - first, 0) for other in others)
        ration = max(RATION * sweep.trials, LEAST_RATION)
        by_now = 1 + (ration - 1) * min(1, (len(self.trials) + 1) / sweep.trials)
        return used + 1 - first <= ration and used + self._next_decision(trial) - first <= by_now
