"""Scores of predicted numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def rmse(summed: Sequence[float]) -> float:
    squared_errors, examples = summed
    return math.sqrt(squared_errors / examples)


def rank_moments(models: Sequence[Sequence[Any]]) -> np.ndarray:
    """Returns the terms of the ranks' correlation, from each model's rows of a label and a prediction.

    The ranks are those in the whole set, so a resample of the examples does not rank them anew.
    """
    ranks = np.apply_along_axis(_centred_ranks, 1, np.array(models, float))
    labels = ranks[..., 0]
    predictions = ranks[..., 1]
    return np.stack([np.ones_like(labels), labels, predictions, labels**2, predictions**2, labels * predictions], -1)


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """Returns ranks around 0, of which equal values share the mean. Training processes do not load SciPy."""
    in_order = np.sort(values)
    below = np.searchsorted(in_order, values, side="left")
    above = len(values) - np.searchsorted(in_order, values, side="right")
    return np.asarray(below - above) / 2


def correlation(summed: Sequence[float]) -> float:
    """Returns Pearson's correlation from the sums of `rank_moments`, or 0 if either side never varies."""
    examples, labels, predictions, label_squares, prediction_squares, products = summed
    label_spread = examples * label_squares - labels**2
    prediction_spread = examples * prediction_squares - predictions**2
    if label_spread <= 0 or prediction_spread <= 0:
        return 0.0
    return (examples * products - labels * predictions) / math.sqrt(label_spread * prediction_spread)
