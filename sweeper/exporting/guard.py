"""Judges whether a merged or quantised model has kept the trial's gain over the untuned model.

Two scores are watched: the one that chose the winner, and a steady one. A metric such as accuracy jumps by whole
examples, so it can miss a real loss, and can also drop by chance.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sweeper.metrics.scoring import tallied, total_of
from sweeper.protocol.examples import Scored
from sweeper.spec.metrics import LOSS_METRICS, Objective, direction_of
from sweeper.spec.settings import Spec
from sweeper.wording import score_text

SPARED_SHARE = 0.1  # of the gain
_LIKELY_ERRORS = 1.65  # so many standard errors are enough to ask for a wider type,
_CERTAIN_ERRORS = 3.0  # and so many to refuse
_PRECISION_SHIFT = 0.01  # of a score: the same weights may score this differently in another type
_SERVER_SHIFT = 0.005  # and this differently in another program
_RESAMPLES = 500


@dataclass(frozen=True)
class GainGuard:
    spec: Spec
    untuned: Mapping[str, float]
    targets: Sequence[int]  # for each eval example
    tuned: Scored  # the weights as they were trained

    def lost_to_rounding(self, merged: Scored) -> str | None:
        """Says what a merge in 16 bits has lost, if that is reason to try a wider type."""
        for objective in self._watched():
            allowed = self._spared(objective.metric)
            if objective.metric != self._steady_metric():
                allowed = max(allowed, _LIKELY_ERRORS * self._standard_error(objective.metric, merged))
            if self._drop(objective, merged) > allowed:
                return self._described(objective.metric, merged)
        return None

    def clearly_lost(self, merged: Scored) -> str | None:
        """Says what a merge has lost, if neither chance nor the change of type can account for it."""
        for objective in self._watched():
            metric = objective.metric
            allowed = self._spared(metric) + _PRECISION_SHIFT * abs(self.tuned.scores[metric]) + 1e-4
            drop = self._drop(objective, merged)
            if drop == math.inf or drop > allowed + _CERTAIN_ERRORS * self._standard_error(metric, merged):
                return self._described(metric, merged)
        return None

    def lost_to_quantization(self, served: Scored) -> str | None:
        """Says what a quantised model has lost, if that is a marked part of the gain and unlikely to be chance."""
        for objective in self._watched():
            metric = objective.metric
            drop = self._drop(objective, served)
            allowed = max(self._spared(metric), _SERVER_SHIFT * abs(self.tuned.scores[metric]))
            if drop == math.inf or drop > max(allowed, _LIKELY_ERRORS * self._standard_error(metric, served)):
                return self._described(metric, served)
        return None

    def _steady_metric(self) -> str | None:
        task = self.spec.train.task
        # After DPO or ORPO the loss may not have moved at all, while the margin holds what was learnt.
        if task.needs_reference:
            return "preference_margin"
        if task.learns_from_rewards:  # it never aimed at the references, if there are any
            return None
        return "eval_loss"

    def _watched(self) -> list[Objective]:
        chosen_by = self.spec.objective
        if chosen_by.metric in LOSS_METRICS:
            chosen_by = Objective("eval_loss", "minimize")
        steady = self._steady_metric()
        if steady is None:
            return [chosen_by]
        return list(dict.fromkeys([Objective(steady, str(direction_of(steady))), chosen_by]))

    def _spared(self, metric: str) -> float:
        """Returns how much of the gain an export may lose."""
        before = self.tuned.scores[metric]
        return float(SPARED_SHARE * abs(before - self.untuned.get(metric, before)))

    def _drop(self, objective: Objective, exported: Scored) -> float:
        after = exported.scores.get(objective.metric, math.nan)
        if not math.isfinite(after):
            return math.inf
        return objective.cost(after - self.tuned.scores[objective.metric])

    def _standard_error(self, metric: str, exported: Scored) -> float:
        """Returns that of the drop, by a paired bootstrap, or zero where the examples cannot be lined up."""
        before = self._rows(metric, self.tuned)
        after = self._rows(metric, exported)
        if not len(before) or len(before) != len(after):
            return 0.0
        total = total_of(self._kind(metric)) or _mean
        draws = np.random.RandomState(0).multinomial(len(before), np.full(len(before), 1 / len(before)), _RESAMPLES)
        before_sums = np.tensordot(draws, before, 1).tolist()
        after_sums = np.tensordot(draws, after, 1).tolist()
        return float(np.std([total(old) - total(new) for old, new in zip(before_sums, after_sums, strict=True)]))

    def _kind(self, metric: str) -> str | None:
        if metric == "eval_loss":
            return metric
        return self.spec.measures[metric].kind

    def _rows(self, metric: str, scored: Scored) -> np.ndarray:
        """Returns, for each example, the counts that are summed to give the score."""
        if metric == "eval_loss":
            return np.array(list(zip(scored.examples.losses, self.targets, strict=False)), float)
        rows = scored.examples.rows(metric) or []
        if rows and total_of(self._kind(metric)):
            return np.array(tallied(self._kind(metric), [rows])[0], float)
        return np.array([[score or 0.0, score is not None] for score in rows], float)

    def _described(self, metric: str, exported: Scored) -> str:
        before = score_text(self.tuned.scores[metric])
        after = score_text(exported.scores.get(metric, math.nan))
        return f"{metric} from {before} to {after} (untuned: {score_text(self.untuned.get(metric))})"


def _mean(sums: Sequence[float]) -> float:
    return sums[0] / max(sums[1], 1)
