"""Whether a trial should stop, judged against its peers at the same fraction of their examples.

Optuna's pruners line trials up by step, and its median ignores trials that still run; here neither would do.
"""

import math
import statistics
from collections.abc import Sequence

from sweeper.search.auto import judging
from sweeper.search.trials import Past, Stop, standing_at
from sweeper.spec.settings import Spec

MEDIAN_PEERS = 3


def judge(spec: Spec, trial: Past, others: Sequence[Past], at: float) -> Stop | None:
    if spec.sweep.pruner == "auto":
        return judging.judge(spec, trial, others, at)
    reason = _below_peers(spec, trial, others, at)
    return Stop("pruned", reason) if reason else None


def _below_peers(spec: Spec, trial: Past, others: Sequence[Past], at: float) -> str | None:
    own = standing_at(spec, trial, at)
    found = (standing_at(spec, other, at) for other in others if other.state != "diverged")
    peers = [value for value in found if value is not None]
    assert own is not None
    score = spec.objective.score
    stated = f"at {at:.1%} its {spec.sweep.metric} of {score(own):.4g}".replace(".0%", "%")
    if spec.sweep.pruner == "median":
        if len(peers) >= MEDIAN_PEERS and own > (median := statistics.median(peers)):
            return f"{stated} was worse than the median of {len(peers)} trials, {score(median):.4g}"
    elif (better := sum(value < own for value in peers)) >= math.ceil((len(peers) + 1) / 2):
        return f"{stated} ranked {better + 1} of {len(peers) + 1}, and only the better half goes on"
    return None
