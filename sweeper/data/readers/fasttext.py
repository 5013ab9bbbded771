"""Reads fastText's lines, in which each label is a word that begins with `__label__`."""

import re
from collections.abc import Iterator

from sweeper.data.readers import plain_text, tables
from sweeper.data.readers.data_file import DataFile
from sweeper.data.rows.row import Row

# The commas that some published files have after a label go with it.
_LABEL = re.compile(r"(?<!\S)__label__(\S+)(?:\s+,(?!\S))?\s*")


def is_fasttext(file: DataFile) -> bool:
    """Returns whether most of the first lines begin or end with a label."""
    if file.suffix in tables.SUFFIXES:
        return False
    lines = [line.split() for line in file.head.splitlines() if line.strip()]
    labelled = [words for words in lines if _LABEL.match(words[0]) or _LABEL.match(words[-1])]
    return bool(labelled) and 2 * len(labelled) >= len(lines)


def read_fasttext(file: DataFile) -> Iterator[Row]:
    for row in plain_text.read_lines(file):
        if not row.fields:
            yield row
            continue
        line = row.fields["text"]
        yield Row(row.place, {"text": _LABEL.sub("", line).strip(), "label": _LABEL.findall(line) or None})
