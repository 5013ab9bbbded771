"""Scores of predicted numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # its parts load on first use


def rmse(summed: Sequence[float]) -> float:
    squared_errors, examples = summed
    return math.sqrt(squared_errors / examples)


def rank_moments(models: Sequence[Sequence[Any]]) -> np.ndarray:
    """Returns the terms of the ranks' correlation, from each model's rows of a label and a prediction.

    The ranks are those in the whole set, so a resample of the examples does not rank them anew.
    """
    ranks = scipy.stats.rankdata(np.array(models, float), axis=1)
    ranks -= (ranks.shape[1] + 1) / 2
    labels = ranks[..., 0]
    predictions = ranks[..., 1]
    return np.stack([np.ones_like(labels), labels, predictions, labels**2, predictions**2, labels * predictions], -1)


def correlation(summed: Sequence[float]) -> float:
    """Returns Pearson's correlation from the sums of `rank_moments`, or 0 if either side never varies."""
    examples, labels, predictions, label_squares, prediction_squares, products = summed
    label_spread = examples * label_squares - labels**2
    prediction_spread = examples * prediction_squares - predictions**2
    if label_spread <= 0 or prediction_spread <= 0:
        return 0.0
    return (examples * products - labels * predictions) / math.sqrt(label_spread * prediction_spread)
