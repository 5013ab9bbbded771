"""Every point of a finite space, in a seeded order."""

import math
import random
from collections.abc import Iterator

from sweeper.protocol.messages import Params
from sweeper.spec.space import Range, Space, size_of, space_size


def points(space: Space, seed: int) -> Iterator[Params]:
    """Strides through the points' numbers, so that a huge grid is never listed and a part of one is spread out."""
    size = int(space_size(space))
    start, stride = random.Random(seed).randrange(size), int(size * 0.618) + 1
    while math.gcd(stride, size) != 1:
        stride += 1
    for count in range(size):
        number, point = (start + count * stride) % size, {}
        for name, dimension in space.items():
            number, index = divmod(number, int(size_of(dimension)))
            point[name] = dimension.at(index) if isinstance(dimension, Range) else dimension[index]
        yield point
