"""Whether a trial should stop, judged against its peers at the same fraction of their examples.

Optuna's pruners line trials up by step, and its median ignores trials that still run; here neither would do.
"""

import math
import statistics
import warnings
from collections.abc import Sequence

from sweeper.protocol.stopping import judged_fraction
from sweeper.search.trials import Past, Stop, Warn, curve, standing_at
from sweeper.spec.settings import Spec

MEDIAN_PEERS = 3


def is_untuned(trial: Past, untuned_loss: float | None) -> bool:
    """As after the one step whose learning rate is 0. Then there is nothing to judge yet."""
    loss = trial.history[0].get("eval_loss") if len(trial.history) == 1 else None
    return loss is not None and untuned_loss is not None and math.isclose(loss, untuned_loss, rel_tol=1e-3)


def judge(spec: Spec, trial: Past, others: Sequence[Past], warn: Warn = warnings.warn) -> Stop | None:
    """Judges the trial's latest evaluation, if it is its first at or past one of `evaluate_at`."""
    reached = [0.0, 0.0] + [progress for progress, _ in curve(spec, trial)]
    at = judged_fraction(spec.sweep.evaluate_at, *reached[-2:])
    if at is None or spec.sweep.pruner == "none" or not spec.search:
        return None
    try:
        return _judge(spec, trial, others, at)
    except Exception as error:  # no history may make a study unrunnable
        warn(f"The pruner {spec.sweep.pruner} could not judge a trial, which goes on: {error!r}")
        return None


def _judge(spec: Spec, trial: Past, others: Sequence[Past], at: float) -> Stop | None:
    if spec.sweep.pruner == "auto":
        from sweeper.search.auto import judging  # SciPy takes half a second to import

        return judging.judge(spec, trial, others, at)
    reason = _below_peers(spec, trial, others, at)
    return Stop("pruned", reason) if reason else None


def _below_peers(spec: Spec, trial: Past, others: Sequence[Past], at: float) -> str | None:
    own = standing_at(spec, trial, at)
    found = (standing_at(spec, other, at) for other in others if other.state != "diverged")
    peers = [value for value in found if value is not None]
    assert own is not None
    sign = -1 if spec.maximize else 1
    stated = f"at {at:.1%} its {spec.sweep.metric} of {sign * own:.4g}".replace(".0%", "%")
    if spec.sweep.pruner == "median":
        if len(peers) >= MEDIAN_PEERS and own > (median := statistics.median(peers)):
            return f"{stated} was worse than the median of {len(peers)} trials, {sign * median:.4g}"
    elif (better := sum(value < own for value in peers)) >= math.ceil((len(peers) + 1) / 2):
        return f"{stated} ranked {better + 1} of {len(peers) + 1}, and only the better half goes on"
    return None
