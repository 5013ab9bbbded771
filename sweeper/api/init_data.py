"""What `init --from` must learn from a config's data: its columns, its number of rows and its examples' lengths."""

import functools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sweeper.data.readers import sources
from sweeper.data.rows.formats import RowParser
from sweeper.data.rows.row import Row
from sweeper.importers.config import is_here
from sweeper.importers.conversion import Circumstances, Source, nested
from sweeper.spec.objectives import OBJECTIVES
from sweeper.spec.settings import Data, HubSource
from sweeper.wording import Say


def circumstances(gpus: int, objective: str | None, say: Say) -> Circumstances:
    count = functools.cache(_count)  # Several settings need the same file's length.
    return Circumstances(
        gpus=gpus,
        objective=objective,
        columns_of=_columns_of,
        rows_of=lambda source: count(_as_setting(source)),
        size_of=_size_of,
        lengths_of=functools.partial(_lengths_of, say=say),
    )


def _as_setting(source: Source) -> str | HubSource:
    return source if isinstance(source, str) else HubSource(**source)


def _recognises(names: Sequence[str]) -> bool:
    return any(RowParser(Data(train="unused"), task=task).recognises(names) for task in OBJECTIVES.values())


def _rows(source: str | HubSource) -> Iterator[Row] | None:
    """Returns None for what would need the network, or is missing."""
    if isinstance(source, HubSource):
        is_at_hand = sources.is_sliced_here(source.hub) and is_here(source.hub)
    else:
        is_at_hand = is_here(source)
    if not is_at_hand:
        return None
    return (row for rows in sources.read_source(source, "train", _recognises) for row in rows)


def _columns_of(source: Source) -> list[str] | None:
    return next((list(row.fields) for row in _rows(_as_setting(source)) or ()), None)


def _count(source: str | HubSource) -> int | None:
    rows = _rows(source)
    return None if rows is None else sum(1 for _ in rows)


def _size_of(path: str) -> int | None:
    return sources.size_of(path, _recognises) if is_here(path) else None


def _lengths_of(settings: Mapping[str, Any], say: Say) -> list[int]:
    """Tokenises the data as the study will. This fetches the tokenizer and any Hub dataset, but no weights."""
    from sweeper.api.data import prepare_data

    say("Tokenising the data, to count the examples in a packed step.")
    with tempfile.TemporaryDirectory() as scratch:
        prepared = prepare_data(nested(settings) | {"output_dir": scratch})
        return list(prepared.split("train").lengths.tolist())
