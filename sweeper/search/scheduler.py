"""Every decision of the search, from the stored history alone: what a free slot runs, and whether a trial goes on."""

import math
import warnings
from collections.abc import Sequence

from sweeper.protocol.messages import Params
from sweeper.protocol.stopping import judged_fraction
from sweeper.search import pruning, sampling
from sweeper.search.trials import Past, Stop, Warn, curve
from sweeper.spec.settings import Spec

Choice = int | Params | None  # a known trial's number, a new trial's values, or nothing to do


def next_trial(
    spec: Spec, trials: Sequence[Past], hidden_size: int | None = None, warn: Warn = warnings.warn
) -> Choice:
    """A paused trial first, then one that waits, then a new one."""
    if ready := [trial for trial in trials if trial.state in ("paused", "waiting")]:
        return min(ready, key=lambda trial: (trial.state != "paused", trial.number)).number
    return sampling.propose(spec, trials, hidden_size, warn) if len(trials) < spec.sweep.trials else None


def decision_points(spec: Spec) -> list[float]:
    return [] if spec.sweep.pruner == "none" else spec.sweep.evaluate_at


def decide(
    spec: Spec, trial: Past, others: Sequence[Past], untuned_loss: float | None = None, warn: Warn = warnings.warn
) -> Stop | None:
    """Judges the trial's latest evaluation, if it is its first at or past a decision point."""
    reached = [0.0, 0.0] + [progress for progress, _ in curve(spec, trial)]
    at = judged_fraction(decision_points(spec), *reached[-2:])
    is_wanted = not spec.search or trial.retry_of is not None  # it was asked for, to see its end
    if at is None or is_wanted or _is_untuned(trial, untuned_loss):
        return None
    try:
        return pruning.judge(spec, trial, others, at)
    except Exception as error:  # no history may make a study unrunnable
        warn(f"The pruner {spec.sweep.pruner} could not judge a trial, which goes on: {error!r}")
        return None


def _is_untuned(trial: Past, untuned_loss: float | None) -> bool:
    """As after the one step whose learning rate is 0. Then there is nothing to judge yet."""
    loss = trial.history[0].get("eval_loss") if len(trial.history) == 1 else None
    return loss is not None and untuned_loss is not None and math.isclose(loss, untuned_loss, rel_tol=1e-3)
