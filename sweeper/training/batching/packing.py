"""Lays examples end to end in one row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Row:
    ids: np.ndarray
    positions: np.ndarray  # of each token in its own example
    sources: np.ndarray  # for each example and position, the token that stands there; past its end, its last one
    places: np.ndarray  # for each token, its first flat index in `sources`


def pack(sequences: Sequence[np.ndarray], share: bool) -> Row:
    """With `share`, examples that begin alike, as with a system prompt, have those tokens in the row only once.

    A causal model computes the same for them in each example, and the gradients from all of those add up.
    """
    longest = max(map(len, sequences))
    table = np.full((len(sequences), longest), -1)
    sources, own, count = np.zeros_like(table), np.zeros(table.shape, bool), 0
    for index, ids in enumerate(sequences):
        table[index, : len(ids)], start = ids, 0
        if share and index:
            alike = np.logical_and.accumulate(table[:index, : len(ids)] == ids, axis=1).sum(1)
            start = alike.max()
            sources[index, :start] = sources[alike.argmax(), :start]
        own[index, start : len(ids)] = True
        sources[index, start : len(ids)] = count + np.arange(len(ids) - start)
        sources[index, len(ids) :] = sources[index, len(ids) - 1]
        count += len(ids) - start
    places = np.flatnonzero(own)
    return Row(table.ravel()[places], places % longest, sources, places)
