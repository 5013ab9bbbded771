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
    """Returns the sequences as one row. With `share`, a beginning that several have is in it only once.

    A causal model computes the same for those tokens in each example, and the gradients from all of them add up.
    """
    longest = max(map(len, sequences))
    table = np.full((len(sequences), longest), -1)
    sources = np.zeros_like(table)
    is_in_row = np.zeros(table.shape, bool)
    row_length = 0
    for index, ids in enumerate(sequences):
        table[index, : len(ids)] = ids
        shared = 0
        if share and index:
            common_lengths = np.logical_and.accumulate(table[:index, : len(ids)] == ids, axis=1).sum(1)
            shared = common_lengths.max()
            sources[index, :shared] = sources[common_lengths.argmax(), :shared]
        is_in_row[index, shared : len(ids)] = True
        sources[index, shared : len(ids)] = row_length + np.arange(len(ids) - shared)
        sources[index, len(ids) :] = sources[index, len(ids) - 1]
        row_length += len(ids) - shared
    places = np.flatnonzero(is_in_row)
    return Row(ids=table.ravel()[places], positions=places % longest, sources=sources, places=places)
