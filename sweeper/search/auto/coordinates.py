"""Places points in the unit hypercube, in which distance means difference."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sweeper.protocol.messages import Params
from sweeper.spec.space import Dimension, Range, Space, is_ordered


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def points_at(space: Space, places: np.ndarray) -> list[Params]:
    """Returns the points at these places, which have a row for each point and a column for each name."""
    columns = [_values_at(dimension, column) for dimension, column in zip(space.values(), places.T, strict=True)]
    return [dict(zip(space, row, strict=True)) for row in zip(*columns, strict=True)]


def _values_at(dimension: Dimension, places: np.ndarray) -> list[Any]:
    if not isinstance(dimension, Range):
        choices = sorted(dimension) if is_ordered(dimension) else dimension
        indices = np.minimum(places * len(choices), len(choices) - 1).astype(int)
        return [choices[index] for index in indices]
    low = dimension.low
    high = dimension.high
    if dimension.log:
        values = (low * (high / low) ** places).tolist()
    else:
        values = (low + (high - low) * places).tolist()
    if high - low > abs(high) / 10:  # it is wide enough for four digits, which people can type
        values = [float(f"{value:.4g}") for value in values]
    return [dimension.snap(value) for value in values]


def positions(space: Space, points: Sequence[Params]) -> list[np.ndarray]:
    """Returns for each searched name the points' coordinates."""
    return [_coordinates(dimension, [point.get(name) for point in points]) for name, dimension in space.items()]


def _coordinates(dimension: Dimension, values: list[Any]) -> np.ndarray:
    """Returns a row for each value. Unordered choices get a column each, so that they are equally far apart."""
    if isinstance(dimension, Range):
        return _scaled(values, low=dimension.low, high=dimension.high, log=dimension.log)
    if is_ordered(dimension):
        return _scaled(values, low=min(dimension), high=max(dimension), log=min(dimension) > 0)
    one_hot = np.array([[value == choice for choice in dimension] for value in values])
    return one_hot.reshape(-1, len(dimension)) / math.sqrt(2)


def _scaled(values: list[Any], *, low: float, high: float, log: bool) -> np.ndarray:
    """Returns one column. A value from before the range was narrowed is outside 0 to 1, and a missing one midway."""
    middle = (low + high) / 2
    numbers = np.array([value if is_number(value) else middle for value in values], dtype=float)[:, None]
    if log:
        numbers = np.log(np.maximum(numbers, low / 10))
        low = math.log(low)
        high = math.log(high)
    if high <= low:
        return np.full_like(numbers, 0.5)
    return (numbers - low) / (high - low)


def squared_gaps(these: list[np.ndarray], those: list[np.ndarray]) -> np.ndarray:
    """Returns the squared distances between two lists of positions, indexed by name, this point and that point."""
    return np.stack([((a[:, None] - b[None]) ** 2).sum(-1) for a, b in zip(these, those, strict=True)])
