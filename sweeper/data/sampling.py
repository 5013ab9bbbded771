"""Makes the seeded choices of rows: which are held out, and which make up a sample. It reads and writes no file."""

from collections.abc import Mapping

import numpy as np

from sweeper.errors import InputError
from sweeper.spec.inputs.held_out import auto_size


def divide(keys: np.ndarray, shares: Mapping[str, float | str], labels: np.ndarray | None) -> dict[str, np.ndarray]:
    """Returns the rows of `train`, and of each split that is held out of it."""
    rows = {"train": np.arange(len(keys))}
    for name, share in shares.items():
        fraction = _fraction_of(share, name, keys)
        if not fraction:
            continue
        left = rows["train"]
        left_labels = None if labels is None else labels[left]
        fraction_of_left = fraction * (len(keys) / len(left))
        kept, taken = hold_out(keys[left], fraction_of_left, name, left_labels)
        rows["train"] = left[kept]
        rows[name] = left[taken]
    return rows


def _fraction_of(share: float | str, name: str, keys: np.ndarray) -> float:
    """Returns the fraction of all rows that a split takes. Its `share` is a fraction already, or `auto`."""
    if isinstance(share, float):
        return share
    if name == "test" and len(np.unique(keys)) < 20:  # equal prompts stay together, so no twentieth can be taken
        return 0
    return auto_size(name, len(keys)) / len(keys)


def hold_out(
    keys: np.ndarray, fraction: float, name: str, labels: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that are kept, and those that are held out.

    `keys` are seeded hashes of the prompts, so equal prompts are never parted. With `labels`, each gives its share.
    """
    distinct, first_rows, counts = np.unique(keys, return_index=True, return_counts=True)
    if len(distinct) < 2:
        raise InputError(
            f"data.train has only one distinct prompt, so nothing can be held out. Set data.{name} to a file."
        )
    order = np.arange(len(distinct) - 1)  # the last prompt is always kept
    if labels is not None:
        order = _stratified_order(labels[first_rows], counts)
    misses = np.abs(np.cumsum(counts[order]) - fraction * len(keys))
    last = int(misses.argmin())
    is_held = np.isin(keys, distinct[order[: last + 1]])
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def _stratified_order(labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Orders the texts that may be held out, so that any beginning of the order has each label's share."""
    before, through = _label_fractions(labels, counts)
    order = np.argsort(before + through, kind="stable")
    order = order[through[order] < 1]  # each label keeps a text to train on
    if not len(order):
        raise InputError(
            "No label has two distinct texts, so nothing can be held out. Is data.columns.label the right one?"
        )
    return order


def _label_fractions(labels: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each entry, the fraction of its label's rows that come before it, and that up to its end."""
    by_label = np.argsort(labels, kind="stable")
    totals = np.bincount(labels, counts)
    label_starts = np.cumsum(totals) - totals
    through = np.empty(len(labels))
    through[by_label] = np.cumsum(counts[by_label]) - label_starts[labels[by_label]]
    return (through - counts) / totals[labels], through / totals[labels]


def sample(rows: np.ndarray, most: int | None, seed: int, labels: np.ndarray | None = None) -> np.ndarray:
    """Returns at most `most` of the rows, in their order.

    With the rows' `labels`, each has its share, and at least one row as far as `most` allows.
    """
    if most is None or len(rows) <= most:
        return rows
    # RandomState's streams are frozen; Generator's may change with NumPy, and the study's data with them.
    order = np.random.RandomState(seed).permutation(len(rows))
    if labels is not None:
        before, _ = _label_fractions(labels[order], np.ones(len(rows)))
        order = order[np.argsort(before, kind="stable")]
    return rows[np.sort(order[:most])]
