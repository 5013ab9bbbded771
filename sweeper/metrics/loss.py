"""Scores from each example's summed negative log-likelihood."""

import math
from collections.abc import Sequence


def eval_loss(losses: Sequence[float], targets: int) -> float:
    return math.fsum(losses) / targets if all(map(math.isfinite, losses)) else math.nan


def perplexity(losses: Sequence[float], targets: int) -> float:
    loss = eval_loss(losses, targets)
    return math.inf if loss > 700 else math.exp(loss)  # beyond that, `exp` raises
