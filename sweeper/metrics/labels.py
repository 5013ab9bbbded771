"""Scores of predicted labels. An example's row is its label's number, and the prediction's."""

from collections.abc import Sequence

import numpy as np


def tallies(rows: np.ndarray) -> np.ndarray:
    """For each example and class, whether it was rightly predicted; and then, how often the class came up."""
    hot = np.eye(int(rows.max()) + 1, dtype=np.int8)[rows.astype(int)]
    return np.concatenate([hot.min(-2), hot.sum(-2, dtype=np.int8)], -1)


def macro_f1(summed: Sequence[float]) -> float:
    """Over the classes that are a label or a prediction at least once, as in scikit-learn."""
    right, seen = np.split(np.asarray(summed), 2)
    return float(np.mean(2 * right[seen > 0] / seen[seen > 0]))
