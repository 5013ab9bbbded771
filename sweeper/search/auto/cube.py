"""The search space as a unit cube, in which distance means difference."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sweeper.protocol.messages import Params
from sweeper.spec.space import Dimension, Range, Space, is_ordered


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def value_at(dimension: Dimension, position: float) -> Any:
    if not isinstance(dimension, Range):
        choices = sorted(dimension) if is_ordered(dimension) else dimension
        return choices[min(int(position * len(choices)), len(choices) - 1)]
    low, high = dimension.low, dimension.high
    value = low * (high / low) ** position if dimension.log else low + (high - low) * position
    return dimension.snap(
        float(f"{value:.4g}") if high - low > abs(high) / 10 else value
    )  # digits that people can type


def position(dimension: Dimension, value: Any) -> list[float]:
    """Outside 0 to 1 for a value from before the range was narrowed. Unordered choices are equally far apart."""
    if isinstance(dimension, Range):
        low, high, log = dimension.low, dimension.high, dimension.log
    elif is_ordered(dimension) and is_number(value):
        low, high = min(dimension), max(dimension)
        log = low > 0
    else:
        return [0.5] if is_ordered(dimension) else [(value == choice) / math.sqrt(2) for choice in dimension]
    if log:
        low, high, value = math.log(low), math.log(high), math.log(max(value, low / 10))
    return [(value - low) / (high - low) if high > low else 0.5]


def positions(space: Space, points: Sequence[Params]) -> list[np.ndarray]:
    """For each searched name, the points' coordinates."""
    return [np.array([position(dimension, point[name]) for point in points]) for name, dimension in space.items()]


def squared_gaps(these: list[np.ndarray], those: list[np.ndarray]) -> np.ndarray:
    """Indexed by name, this point, that point."""
    return np.stack([((a[:, None] - b[None]) ** 2).sum(-1) for a, b in zip(these, those, strict=True)])
