"""Works out how many examples a packed step held: a tool that packs counts sequences, and sweeper counts examples."""

from collections.abc import Callable, Iterator

import numpy as np

from sweeper.errors import SweeperError
from sweeper.importers.config import Config
from sweeper.importers.draft import Draft

# Takes the examples' lengths, and returns how many examples a packed sequence holds on average.
Packer = Callable[[np.ndarray], float]

_MOST_SHUFFLED = 20_000  # First fit takes quadratic time, and a larger sample gives the same mean.


def carry_packing(draft: Draft, config: Config, key: str, packer: Packer) -> None:
    """Raises the batch size from sequences to examples. The model and the data must be carried over first."""
    sequences = draft.batch_size
    try:
        lengths = np.asarray(draft.example_lengths())
    except SweeperError as error:
        reason = str(error).splitlines()[0]
        draft.lose(
            config,
            key,
            f"a step there held {sequences} packed sequences, and so more examples than the {sequences} here. "
            f"Run init again once the data can be tokenised, and it counts them. {reason}",
        )
        return
    per_sequence = packer(lengths)
    batch_size = min(max(1, round(sequences * per_sequence)), len(lengths))
    product = f"{per_sequence:.2f} examples in a packed sequence x {draft.remarks['train.batch_size']}"
    draft.set("train.batch_size", batch_size, product)
    draft.examples = len(lengths)


def end_to_end(lengths: np.ndarray, capacity: int) -> float:
    """Joins the examples, and cuts them wherever a sequence ends."""
    return capacity / float(lengths.mean())


def shuffled_first_fit(lengths: np.ndarray, capacity: int, group_size: int, bin_size: int) -> float:
    """Puts each example in the first sequence that has room, and holds fewer than `bin_size` examples."""
    sample = _shuffled(lengths)
    sequences = sum(_first_fit(part, capacity, bin_size) for part in _groups(sample, group_size))
    return len(sample) / sequences


def shuffled_next_fit(lengths: np.ndarray, capacity: int) -> float:
    """Begins a new sequence whenever an example does not fit in the last one."""
    sample = _shuffled(lengths)
    sequences = 0
    room = 0
    for length in sample.tolist():
        if length > room:
            sequences += 1
            room = capacity
        room -= length
    return len(sample) / sequences


def first_fit_decreasing(lengths: np.ndarray, capacity: int, group_size: int) -> float:
    """Takes each group of rows from its longest example down, and puts each in the first sequence that has room."""
    sequences = sum(_first_fit(np.sort(part)[::-1], capacity, len(part)) for part in _groups(lengths, group_size))
    return len(lengths) / sequences


def best_fit_decreasing(lengths: np.ndarray, capacity: int, group_size: int) -> float:
    """Takes each group of rows from its longest example down, and puts each in the fullest sequence that has room."""
    sequences = sum(_best_fit(np.sort(part)[::-1], capacity) for part in _groups(lengths, group_size))
    return len(lengths) / sequences


def _shuffled(lengths: np.ndarray) -> np.ndarray:
    return np.random.RandomState(0).permutation(lengths)[:_MOST_SHUFFLED]


def _groups(lengths: np.ndarray, size: int) -> Iterator[np.ndarray]:
    for start in range(0, len(lengths), size):
        yield lengths[start : start + size]


def _first_fit(lengths: np.ndarray, capacity: int, bin_size: int) -> int:
    """Returns how many sequences first fit fills."""
    room = np.full(len(lengths), capacity)
    held = np.zeros(len(lengths), int)
    for length in lengths:
        chosen = np.argmax(room >= length)
        room[chosen] -= length
        held[chosen] += 1
        if held[chosen] == bin_size:
            room[chosen] = 0
    return int(np.count_nonzero(held))


def _best_fit(lengths: np.ndarray, capacity: int) -> int:
    """Returns how many sequences best fit fills."""
    room = np.full(len(lengths), capacity)
    for length in lengths:
        chosen = np.argmin(np.where(room >= length, room, capacity + 1))
        room[chosen] -= length
    return int(np.count_nonzero(room < capacity))
