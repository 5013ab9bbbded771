"""Learns what a conversion needs from a config's data: its columns, its number of rows and its examples' lengths."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sweeper.data.readers import sources
from sweeper.data.rows.formats import RowParser
from sweeper.data.rows.row import Row
from sweeper.importers.config import is_here
from sweeper.spec.objectives import OBJECTIVES, TrainingObjective
from sweeper.spec.settings import Data, HubSource

Source = str | dict[str, str]  # as `data.train` takes it


class LocalData:
    """Looks at data that is on this machine. It answers None for data that is missing or would need the network."""

    def __init__(self, example_lengths: Callable[[dict[str, Any]], Sequence[int]]) -> None:
        """`example_lengths` tokenises a spec's data, and returns each training example's number of tokens."""
        self.example_lengths = example_lengths
        self._row_counts: dict[str | HubSource, int] = {}  # Several settings need the same file's length.

    def columns(self, source: Source) -> list[str] | None:
        """Returns the columns of a source's first row."""
        setting = _as_setting(source)
        if not _is_local(setting):
            return None
        for row in _rows(setting):
            return list(row.fields)
        return None

    def check_first_row(self, source: Source, data: Data, task: TrainingObjective) -> None:
        """Raises if these settings cannot read a source's first row."""
        setting = _as_setting(source)
        if _is_local(setting):
            next(RowParser(data, task=task).examples(_rows(setting)), None)

    def row_count(self, source: Source) -> int | None:
        setting = _as_setting(source)
        if not _is_local(setting):
            return None
        if setting not in self._row_counts:
            self._row_counts[setting] = sum(1 for _ in _rows(setting))
        return self._row_counts[setting]

    def sliceable_rows(self, path: str) -> int | None:
        """Returns a file's number of rows as a slice counts them, which is with the empty ones."""
        if not is_here(path):
            return None
        return sources.size_of(path, _recognises)


def _as_setting(source: Source) -> str | HubSource:
    if isinstance(source, str):
        return source
    return HubSource(**source)


def _is_local(source: str | HubSource) -> bool:
    if isinstance(source, HubSource):
        return sources.is_sliced_here(source.hub) and is_here(source.hub)
    return is_here(source)


def _rows(source: str | HubSource) -> Iterator[Row]:
    return itertools.chain.from_iterable(sources.read_source(source, "train", _recognises))


def _recognises(columns: Sequence[str]) -> bool:
    """Returns whether any objective can read rows with these columns."""
    return any(RowParser(Data(train="unused"), task=task).recognises(columns) for task in OBJECTIVES.values())
