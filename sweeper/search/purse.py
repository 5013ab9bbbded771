"""What the budget still allows, once the running trials have had what they were promised."""

import math
from collections.abc import Sequence

from sweeper.protocol.messages import OPEN_STATES
from sweeper.search.auto.curves import rungs_of, rungs_passed
from sweeper.search.trials import Context, Past, curve, is_wanted
from sweeper.spec.budget import ROUNDING, Ledger
from sweeper.spec.settings import Spec

# Without a budget: the full trials that `auto` spends beyond the first evaluations, for each trial and in all.
RATION, LEAST_RATION = 0.195, 3.0


def is_rationed(spec: Spec) -> bool:
    """With epochs searched, the same fraction is not the same amount of data."""
    return spec.sweep.pruner == "auto" and bool(spec.search) and not {"epochs", "max_steps"} & {*spec.space}


def most_parked(spec: Spec) -> int:
    return int(min(spec.sweep.keep_parked, spec.most_trials - 1)) if is_rationed(spec) and spec.kind.resumes else 0


class Purse:
    """Nothing starts or goes on unless it could reach its end, so the budget always holds a complete trial."""

    def __init__(self, spec: Spec, trials: Sequence[Past], context: Context) -> None:
        self.spec, self.trials, self.context, self.rungs = spec, trials, context, rungs_of(spec)
        self.ledger = Ledger(spec.sweep.budget, trials)
        self.left = self.ledger.left()
        self.has_winner = any(trial.state == "complete" for trial in trials)
        self.leader = self._leader() if is_rationed(spec) else None
        self.promised = {id(trial): self._promised(trial) for trial in trials if trial.state == "running"}

    def _leader(self) -> Past | None:
        """The open trial to complete: it holds the best score, or no trial is complete and it is the furthest."""
        if self.spec.sweep.select == "best":
            held = (trial for trial in self.trials if trial.state in ("complete", *OPEN_STATES) and trial.history)
            scores = [(min(value for _, value in found), trial) for trial in held if (found := curve(self.spec, trial))]
            if scores:
                best = min(scores, key=lambda pair: (pair[0], pair[1].state != "complete"))[1]
                return best if best.state != "complete" else None
        unfinished = () if self.has_winner else (trial for trial in self.trials if trial.state in OPEN_STATES)
        return max(unfinished, key=lambda trial: (trial.progress, -trial.number), default=None)

    def _promised(self, trial: Past) -> float:
        """Up to the evaluation at which we next decide. Another driver may already have let its trial go on."""
        is_ours = is_rationed(self.spec) and trial.owner == self.context.driver
        if not is_ours or trial is self.leader or is_wanted(self.spec, trial):
            return self._to_end(trial)
        return (max(self._next_decision(trial) - trial.progress, 0) + trial.may_redo) * trial.weight

    def _next_decision(self, trial: Past) -> float:
        """A script is heard only where it reports, which is unknown until one has got that far."""
        rung = [*self.rungs, 1.0][rungs_passed(self.rungs, trial.history[-1]["progress"] if trial.history else 0)]
        reports = self.ledger.reports
        if reports and reports[-1] >= rung - ROUNDING:
            return self.ledger.report_after(rung - 2 * ROUNDING)
        stride = max(b - a for a, b in zip([0, *reports], reports, strict=False)) if reports else 1.0
        return min(1.0, rung + (min(stride, rung) if self.spec.kind.knows_training else stride))

    def _to_end(self, trial: Past | None) -> float:
        if trial is None:
            return min((size.weight for size in (self.context.sizes or {}).values()), default=1.0)
        return (1 - trial.progress + trial.may_redo) * trial.weight

    @property
    def unpromised(self) -> float:
        return self.left - math.fsum(self.promised.values())

    def affords(self, trial: Past | None) -> bool:
        """Whether a trial, or a new one, can run to its end. The last hope of a winner does, whatever it costs."""
        others = [amount for key, amount in self.promised.items() if key != id(trial)]
        is_last_hope = trial is not None and not self.has_winner and not others
        return is_last_hope or self._to_end(trial) <= self.left - math.fsum(others) + ROUNDING

    def may_start(self) -> bool:
        return len(self.trials) < self.spec.sweep.trials and self.affords(None)

    def parked(self) -> list[Past]:
        return [
            trial
            for trial in self.trials
            if trial.parked and self.context.can_run(trial.variant) and self.affords(trial)
        ]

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
