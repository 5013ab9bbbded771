"""The search space as a unit cube, in which distance means difference."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sweeper.protocol.messages import Params
from sweeper.spec.space import Dimension, Range, Space, is_ordered


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def values_at(dimension: Dimension, places: np.ndarray) -> list[Any]:
    if not isinstance(dimension, Range):
        choices = sorted(dimension) if is_ordered(dimension) else dimension
        return [choices[index] for index in np.minimum(places * len(choices), len(choices) - 1).astype(int)]
    low, high = dimension.low, dimension.high
    values = (low * (high / low) ** places if dimension.log else low + (high - low) * places).tolist()
    is_wide = high - low > abs(high) / 10  # enough for four digits, which people can type
    return [dimension.snap(float(f"{value:.4g}") if is_wide else value) for value in values]


def points_at(space: Space, places: np.ndarray) -> list[Params]:
    """`places` has a row for each point, and a column for each name."""
    columns = [values_at(dimension, column) for dimension, column in zip(space.values(), places.T, strict=True)]
    return [dict(zip(space, row, strict=True)) for row in zip(*columns, strict=True)]


def _coordinates(dimension: Dimension, values: list[Any]) -> np.ndarray:
    """Outside 0 to 1 for a value from before the range was narrowed, and in the middle for none.

    Unordered choices are equally far apart."""
    if isinstance(dimension, Range):
        low, high, log = dimension.low, dimension.high, dimension.log
    elif is_ordered(dimension):
        low, high, log = min(dimension), max(dimension), min(dimension) > 0
    else:
        chosen = np.array([[value == choice for choice in dimension] for value in values])
        return chosen.reshape(-1, len(dimension)) / math.sqrt(2)
    numbers = np.array([value if is_number(value) else (low + high) / 2 for value in values], dtype=float)[:, None]
    if log:
        low, high, numbers = math.log(low), math.log(high), np.log(np.maximum(numbers, low / 10))
    return (numbers - low) / (high - low) if high > low else np.full_like(numbers, 0.5)


def positions(space: Space, points: Sequence[Params]) -> list[np.ndarray]:
    """For each searched name, the points' coordinates."""
    return [_coordinates(dimension, [point.get(name) for point in points]) for name, dimension in space.items()]


def squared_gaps(these: list[np.ndarray], those: list[np.ndarray]) -> np.ndarray:
    """Indexed by name, this point, that point."""
    return np.stack([((a[:, None] - b[None]) ** 2).sum(-1) for a, b in zip(these, those, strict=True)])
