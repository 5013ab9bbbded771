"""Tokenises the file for each target, and keeps the rows that all of them can read and none was trained on."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from sweeper.data.later_rows import LaterRows
from sweeper.data.prepared import Prepared
from sweeper.data.readers import finding
from sweeper.errors import InputError
from sweeper.evaluating.targets import Target
from sweeper.models import adapters
from sweeper.protocol.examples import Question
from sweeper.spec.loading import tables
from sweeper.spec.settings import HubSource


@dataclass(frozen=True)
class TargetRows:
    """Holds the rows as one target reads them."""

    target: Target
    tokens: Prepared
    example_rows: np.ndarray  # for each example, the number of its row among those that are scored

    def summed_by_row(self, values: Sequence[Any]) -> list[Any]:
        """Adds up the values of a row's examples. A long text has several, and so has a chat in some templates."""
        firsts = np.flatnonzero(np.diff(self.example_rows, prepend=-1))
        if len(firsts) == len(values):  # always so for a classifier, whose counts cannot be added
            return list(values)
        return list(np.add.reduceat(np.array(values), firsts).tolist())

    def targets(self) -> list[int]:
        return self.summed_by_row(self.tokens.split("eval").targets.tolist())

    @functools.cached_property
    def questions_as_asked(self) -> list[Question]:
        return self.tokens.questions("eval", len(self.example_rows))

    @functools.cached_property
    def first_question_of_each_row(self) -> list[int]:
        """Returns their places among `questions_as_asked`."""
        examples = np.array([question.row for question in self.questions_as_asked])
        in_order = np.argsort(examples)
        _, firsts = np.unique(self.example_rows[examples[in_order]], return_index=True)
        return list(in_order[firsts].tolist())

    @functools.cached_property
    def questions(self) -> list[Question]:
        """Returns one for each row, in the file's order."""
        return [self.questions_as_asked[place] for place in self.first_question_of_each_row]


@dataclass(frozen=True, kw_only=True)
class Rows:
    by_target: list[TargetRows]
    places: list[str]  # of each row that is scored, in its file
    left_out: int  # since a target was trained on them
    dropped: int  # since a target cannot read them
    notes: list[str]


def source_of(data: Any, scratch: Path) -> str | HubSource:
    """Returns the data as a spec would name it. Rows in memory are written to a file in `scratch`."""
    source = tables.on_disk({"data": data}, scratch)["data"]
    if isinstance(source, Mapping):
        with contextlib.suppress(ValidationError):
            return HubSource.model_validate(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError("data must be one file, glob or folder, a table of rows, or {'hub': ID, 'split': NAME}.")
    path = Path(source).expanduser().absolute()
    if not path.exists() and not re.search(r"[*?[]", str(source)):
        raise InputError(f"{path} does not exist.")
    finding.files_of(str(path))  # raises if there are none
    return str(path)


def read(targets: Sequence[Target], source: str | HubSource, scratch: Path) -> Rows:
    with contextlib.ExitStack() as stack:
        readers = []
        for number, target in enumerate(targets):
            spec = target.spec.with_settings({"data.eval": source, "data.test": None})
            into = Prepared(scratch / f"tokens-{number}")
            reader = LaterRows(
                spec,
                target.base,
                into,
                tokenizer=target.tokenizer,
                labels=target.training.labels,
                label_spread=target.training.label_spread,
            )
            readers.append(stack.enter_context(reader))
            with _as_errors_of(target):
                reader.read()

        trained: set[int] = set()
        for target, reader in zip(targets, readers, strict=True):
            trained |= reader.rows_with(target.training.trained_keys)
        kept = set.intersection(*(set(reader.example_rows) for reader in readers)) - trained
        row_count = readers[0].row_count
        if not kept:
            raise InputError(
                f"No row is left to score. Of the {row_count:,} rows, {len(trained):,} have a prompt that a target was "
                "trained on. Give rows that none has seen."
            )
        by_target = [_saved(target, reader, kept) for target, reader in zip(targets, readers, strict=True)]
        return Rows(
            by_target=by_target,
            places=[readers[0].places[row] for row in sorted(kept)],
            left_out=len(trained),
            dropped=row_count - len(trained) - len(kept),
            notes=_notes(targets, readers, kept),
        )


def _saved(target: Target, reader: LaterRows, kept: set[int]) -> TargetRows:
    with _as_errors_of(target):
        example_rows = reader.save(kept, target.training.trained_tokens)
    if target.earlier_adapter:
        adapters.copy(target.earlier_adapter, reader.into.adapter)
    return TargetRows(target, reader.into, np.searchsorted(sorted(kept), example_rows))


def _notes(targets: Sequence[Target], readers: Sequence[LaterRows], kept: set[int]) -> list[str]:
    """Returns what the readers found in the rows, and which targets those rows would flatter."""
    notes = []
    for target, reader in zip(targets, readers, strict=True):
        notes += [note.describe("--data") for note in reader.row_notes]
        if chosen_by := len(kept & reader.rows_with(target.training.eval_keys)):
            notes.append(
                f"The eval set that chose {target.name} has {chosen_by:,} of these rows, which may flatter it."
            )
    return list(dict.fromkeys(notes))


@contextlib.contextmanager
def _as_errors_of(target: Target) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = str(error).replace("data.eval", "--data")
        raise InputError(
            f"{message}\n  The rows are read by the data settings of {target.name}, which --set changes."
        ) from None
