"""Scores from a summed negative log-likelihood and its number of targets."""

import math
from collections.abc import Sequence


def per_target(summed: Sequence[float]) -> float:
    loss, targets = summed
    if not math.isfinite(loss):
        return math.nan
    return loss / targets


def perplexity(summed: Sequence[float]) -> float:
    loss = per_target(summed)
    if loss > 700:  # Beyond that, `exp` raises.
        return math.inf
    return math.exp(loss)
