"""Scores of predicted labels. An example's row is its label's number, and the prediction's."""

from collections.abc import Sequence

import numpy as np


def tallies(rows: np.ndarray) -> np.ndarray:
    """Returns two counts for each example and class: first the right predictions, then the labels and predictions."""
    classes = int(rows.max()) + 1
    one_hot = np.eye(classes, dtype=np.int8)[rows.astype(int)]
    right = one_hot.min(axis=-2)
    seen = one_hot.sum(axis=-2, dtype=np.int8)
    return np.concatenate([right, seen], axis=-1)


def macro_f1(summed: Sequence[float]) -> float:
    """Returns the mean F1 of the classes that are a label or a prediction at least once, as scikit-learn does."""
    right, seen = np.split(np.asarray(summed), 2)
    is_seen = seen > 0
    return float(np.mean(2 * right[is_seen] / seen[is_seen]))
