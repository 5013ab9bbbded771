"""Turns slices such as `train[:10%]` into row numbers. `datasets` itself parses them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from sweeper.errors import InputError


def parts_in(wanted: range, sizes: Mapping[Path, int]) -> Iterator[tuple[Path, range]]:
    """For files of these `sizes` that are read as one, yields each one with its own part of `wanted`."""
    offset = 0
    for path, size in sizes.items():
        if part := range(max(wanted.start - offset, 0), min(wanted.stop - offset, size)):
            yield path, part
        offset += size


def ranges_of(split: str, sizes: Mapping[str, int]) -> list[tuple[str, range]]:
    """Returns the split and the row numbers of each part of `split`. `sizes` has each split's number of rows."""
    from datasets import ReadInstruction

    try:
        parts = ReadInstruction.from_spec(split).to_absolute(sizes)
    except ValueError as error:
        raise InputError(f"{split} is not a slice of these rows, as train[:10%] is: {error}") from None
    return [(part.splitname, range(part.from_, part.to)) for part in parts]
