"""Finds out what a file's rows are meant for: by their columns, and for labelled texts, by their labels."""

import itertools
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sweeper.data.labels import columns as label_columns
from sweeper.data.labels import suspicion
from sweeper.data.labels.cells import SeveralLabels
from sweeper.data.readers.sources import read_source
from sweeper.data.rows import column_hints, missing_header
from sweeper.data.rows.examples import Labelled
from sweeper.data.rows.formats import RowParser
from sweeper.data.rows.layouts import Layout
from sweeper.data.rows.pairs.detection import holds_pair
from sweeper.data.rows.row import Recognises, Row, column_key
from sweeper.errors import InputError
from sweeper.spec.objectives import CLASSIFICATION, GRPO, MULTILABEL, OBJECTIVES, SFT, RowKind, TrainingObjective
from sweeper.spec.settings import Data

_FIRST_ROWS = 100
_EXAMPLE_COLUMNS: dict[RowKind, str] = {
    "completions": "prompt=NAME,completion=NAME",
    "pairs": "prompt=NAME,chosen=NAME,rejected=NAME",
    "labels": "text=NAME,label=NAME",
}


@dataclass(frozen=True)
class Guess:
    objective: str
    reason: str | None = None  # follows `since`. It is None if there is nothing to explain


def has_header(data: Data) -> bool:
    """Returns False if the columns are given by their numbers, unless the table's own header is such numbers."""
    if not data.columns or not all(map(str.isdigit, data.columns.values())):
        return True
    first = next(_rows(data, recognises=None), None)
    cells = [] if first is None else [cell for cell in first.fields.values() if cell != ""]
    return len(cells) > 1 and cells == [str(place) for place in range(len(cells))]


def choose(data: Data, is_encoder: bool, asked: str | None) -> Guess:
    """Returns the objective to train for, and refuses columns that none can take. No rows tell that GRPO is meant."""
    if asked:
        return Guess(asked)
    tasks = [task for task in OBJECTIVES.values() if task is not GRPO and (task.has_head or not is_encoder)]
    first_rows = _first_rows(data, tasks)
    if not first_rows:  # reading it in full will tell
        return Guess((CLASSIFICATION if is_encoder else SFT).name)
    if holds_pair(first_rows, data):
        return Guess("reward" if is_encoder else "dpo", "the rows compare answers")
    labelled = RowParser(data, task=CLASSIFICATION).layout_of(first_rows[0])
    unlabelled = None if is_encoder else RowParser(data).layout_of(first_rows[0])
    if labelled and (unlabelled is None or _is_for_a_head(labelled, unlabelled)):
        return _by_labels(data)
    if unlabelled is None:
        raise _unknown_columns(first_rows[0], data, tasks)
    return Guess(SFT.name)


def _first_rows(data: Data, tasks: list[TrainingObjective]) -> list[Row]:
    """Returns those under the header that any of these objectives would recognise."""
    parsers = [RowParser(data, task=task) for task in tasks]

    def recognises(names: Sequence[str]) -> bool:
        return any(parser.recognises(names) for parser in parsers)

    return list(itertools.islice(_rows(data, recognises if data.header else None), _FIRST_ROWS))


def _rows(data: Data, recognises: Recognises | None) -> Iterator[Row]:
    return itertools.chain.from_iterable(read_source(data.sources("train")[0], "train", recognises))


def _is_for_a_head(labelled: Layout, unlabelled: Layout) -> bool:
    """Decides for rows that a language model could learn too."""
    return unlabelled.format == "text" and labelled.columns["label"] not in label_columns.WEAK_LABELS


def _by_labels(data: Data) -> Guess:
    parser = RowParser(data, task=CLASSIFICATION)
    counts: Counter[str] = Counter()
    try:
        for rows in read_source(data.sources("train")[0], "train", parser.header_test):
            counts.update(str(example.label) for _, example in parser.examples(rows) if isinstance(example, Labelled))
    except SeveralLabels:
        return Guess(MULTILABEL.name, "a row may have several labels")
    found = suspicion.of_classes(counts)
    if found is None or not found.is_likely:
        return Guess(CLASSIFICATION.name, f"each row has one of {len(counts):,} labels")
    if len(found.objectives) > 1:
        options = " or ".join(f"--objective {objective.name}" for objective in found.objectives)
        raise InputError(f"{found.sentence()} Say which with {options}.")
    return Guess(found.objectives[0].name, f"the label {found.label[:60]!r} {found.what}")


def _unknown_columns(first: Row, data: Data, tasks: list[TrainingObjective]) -> InputError:
    shown = ", ".join(name[:40] for name in itertools.islice(filter(None, first.fields), 30))
    for name in data.columns.values():
        if column_key(name) not in map(column_key, first.fields):
            return first.error(f"--columns names {name}, but the columns are: {shown}.")
    tasks = [CLASSIFICATION, *tasks]  # its suggestions are the surest
    problem = f"no known format in the columns: {shown}."
    if cells := missing_header.lost_cells(first):
        numbered = _option([missing_header.likely_columns(cells, task) for task in tasks], tasks)
        return first.error(f"{problem}\n  The header may be missing. If so, count the columns from 0: {numbered}")
    named = _option([column_hints.for_unknown_format(first.fields, task) for task in tasks], tasks)
    return first.error(f"{problem}\n  Say which is which: {named}")


def _option(suggestions: list[dict[str, str] | None], tasks: list[TrainingObjective]) -> str:
    """Returns `--columns` with the first of the suggestions, or else with an example for each kind of row."""
    for columns in filter(None, suggestions):
        return "--columns " + shlex.quote(",".join(f"{role}={name}" for role, name in columns.items()))
    return " or ".join(dict.fromkeys(f"--columns {_EXAMPLE_COLUMNS[task.rows]}" for task in tasks))
