"""Scores of predicted labels.

An example's row for `macro_f1` is its label's number and the prediction's. Under `multilabel` it is a list of each, and
then how many classes there are.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sweeper.protocol.examples import labels_and_predictions


def tallies(models: Sequence[Sequence[Any]]) -> np.ndarray:
    """Returns the counts of each model's examples.

    They are each class's right predictions, each class's labels and predictions, and a 1 under `multilabel`.
    """
    first_row = models[0][0]
    is_multilabel = isinstance(first_row[0], list)
    if is_multilabel:
        classes = max(rows[0][2] for rows in models)
    else:
        classes = int(np.max(models)) + 1
    is_label = np.zeros((len(models), len(models[0]), classes), np.int8)
    is_predicted = np.zeros_like(is_label)
    for model, rows in enumerate(models):
        for example, row in enumerate(rows):
            labels, predictions = labels_and_predictions(row)
            is_label[model, example, labels] = 1
            is_predicted[model, example, predictions] = 1
    marks = np.full_like(is_label[..., :1], is_multilabel)
    return np.concatenate([is_label & is_predicted, is_label + is_predicted, marks], axis=-1)


def macro_f1(summed: Sequence[float]) -> float:
    """Returns the classes' mean F1, as scikit-learn does.

    A class that is never a label or a prediction is left out, but under `multilabel` it counts as 0.
    """
    *counts, is_multilabel = summed
    right, seen = np.split(np.asarray(counts), 2)
    is_seen = seen > 0
    classes = len(seen) if is_multilabel else is_seen.sum()
    return float(np.sum(2 * right[is_seen] / seen[is_seen]) / classes)


def micro_f1(summed: Sequence[float]) -> float:
    """Takes the number of right predictions, and that of all labels and predictions."""
    right, seen = summed
    if not seen:
        return 0.0
    return 2 * right / seen
