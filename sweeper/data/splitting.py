"""Seeded choices of rows."""

from collections.abc import Mapping

import numpy as np

from sweeper.errors import InputError
from sweeper.spec.held_out import auto_size


def divide(keys: np.ndarray, shares: Mapping[str, float | str], labels: np.ndarray | None) -> dict[str, np.ndarray]:
    """The rows of `train`, and of each split that is held out of it."""
    rows = {"train": np.arange(len(keys))}
    for name, share in shares.items():
        fraction = share if isinstance(share, float) else _auto_fraction(name, keys)
        if fraction:
            left = rows["train"]
            own_labels = None if labels is None else labels[left]
            kept, taken = hold_out(keys[left], fraction * (len(keys) / len(left)), name, own_labels)
            rows["train"] = left[kept]
            rows[name] = left[taken]
    return rows


def _auto_fraction(name: str, keys: np.ndarray) -> float:
    if name == "test" and len(np.unique(keys)) < 20:  # equal prompts stay together, so no twentieth can be taken
        return 0
    return auto_size(name, len(keys)) / len(keys)


def hold_out(
    keys: np.ndarray, fraction: float, name: str, labels: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept and those held out. `keys` are seeded hashes of the prompts, so equal prompts are never parted."""
    distinct, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    if len(distinct) < 2:
        raise InputError(
            f"data.train has only one distinct prompt, so nothing can be held out. Set data.{name} to a file."
        )
    order = np.arange(len(distinct) - 1)
    if labels is not None:
        before, after = _shares(labels[firsts], counts)
        order = np.argsort(before + after, kind="stable")
        if not len(order := order[after[order] < 1]):  # each label keeps a text to train on
            raise InputError(
                "No label has two distinct texts, so nothing can be held out. Is data.columns.label the right one?"
            )
    last = int(np.abs(np.cumsum(counts[order]) - fraction * len(keys)).argmin())
    held = np.isin(keys, distinct[order[: last + 1]])
    return np.flatnonzero(~held), np.flatnonzero(held)


def _shares(labels: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How much of its label's rows come before each entry, and up to its end."""
    order, totals = np.argsort(labels, kind="stable"), np.bincount(labels, counts)
    through = np.empty(len(labels))
    through[order] = np.cumsum(counts[order]) - (np.cumsum(totals) - totals)[labels[order]]
    return (through - counts) / totals[labels], through / totals[labels]


def sample(rows: np.ndarray, most: int | None, seed: int, labels: np.ndarray | None = None) -> np.ndarray:
    """With the rows' `labels`, each has its share, and at least one row as far as `most` allows."""
    if most is None or len(rows) <= most:
        return rows
    # RandomState's streams are frozen; Generator's may change with NumPy, and the study's data with them.
    order = np.random.RandomState(seed).permutation(len(rows))
    if labels is not None:
        order = order[np.argsort(_shares(labels[order], np.ones(len(rows)))[0], kind="stable")]
    return rows[np.sort(order[:most])]
