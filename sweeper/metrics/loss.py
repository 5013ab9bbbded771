"""Scores from a summed negative log-likelihood and its number of targets."""

import math
from collections.abc import Sequence


def per_target(summed: Sequence[float]) -> float:
    loss, targets = summed
    return loss / targets if math.isfinite(loss) else math.nan


def perplexity(summed: Sequence[float]) -> float:
    loss = per_target(summed)
    return math.inf if loss > 700 else math.exp(loss)  # beyond that, `exp` raises
