"""Seeded choices of rows."""

import numpy as np

from sweeper.errors import InputError


def hold_out(keys: np.ndarray, fraction: float, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept and those held out. `keys` are seeded hashes of the prompts, so equal prompts are never parted."""
    distinct, counts = np.unique(keys, return_counts=True)
    if len(distinct) < 2:
        raise InputError(
            f"data.train has only one distinct prompt, so nothing can be held out. Set data.{name} to a file."
        )
    last = int(np.abs(np.cumsum(counts)[:-1] - fraction * len(keys)).argmin())
    held = keys <= distinct[last]
    return np.flatnonzero(~held), np.flatnonzero(held)


def sample(rows: np.ndarray, most: int | None, seed: int) -> np.ndarray:
    if most is None or len(rows) <= most:
        return rows
    # RandomState's streams are frozen; Generator's may change with NumPy, and the study's data with them.
    return rows[np.sort(np.random.RandomState(seed).permutation(len(rows))[:most])]
