"""Every point of a finite space, in a seeded order."""

import math
import random
from collections.abc import Iterator

from sweeper.protocol.messages import Params
from sweeper.spec.space import Range, Space, size_of, space_size


def points(space: Space, seed: int) -> Iterator[Params]:
    """Yields each point once, in strides, so that a huge grid is never listed and a part of one is spread out."""
    size = int(space_size(space))
    start = random.Random(seed).randrange(size)
    stride = int(size * 0.618) + 1
    while math.gcd(stride, size) != 1:
        stride += 1
    for count in range(size):
        yield _point(space, (start + count * stride) % size)


def _point(space: Space, number: int) -> Params:
    point = {}
    for name, dimension in space.items():
        number, index = divmod(number, int(size_of(dimension)))
        if isinstance(dimension, Range):
            point[name] = dimension.at(index)
        else:
            point[name] = dimension[index]
    return point
