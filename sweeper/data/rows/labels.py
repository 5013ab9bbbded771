"""Labelled texts, and their classes."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from sweeper.data.notes import Notes
from sweeper.data.rows.examples import Labelled
from sweeper.data.rows.fields import Fields
from sweeper.errors import InputError, suggest

MOST_CLASSES = 5000


def read_labelled(fields: Fields) -> Labelled | str:
    """Or the note that says why the row is dropped."""
    if isinstance(fields.get("label"), list):
        raise fields.row.error(f"{fields.name('label')} is a list, but an example has exactly one label.")
    has_pair = "text_pair" in fields.templates or fields.name("text_pair")
    text, second = fields.text("text"), fields.text("text_pair") if has_pair else ""
    if not (label := name_of(fields.text("label"))):
        return "rows were dropped: they have no label"
    return Labelled(text, second or None, label) if (text + second).strip() else "rows were dropped: they have no text"


def name_of(label: str) -> str:
    """A spreadsheet saves true as TRUE, and pandas may save 1 as 1.0."""
    label = label.strip()
    return label.lower() if label.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", label)


class Classes:
    """The labels so far, numbered as they came."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.places: list[str] = []  # of each one's first row

    def number(self, label: str, place: str) -> int:
        if label not in self.numbers:
            if len(self.numbers) == MOST_CLASSES:
                raise InputError(
                    f"{place}: there are over {MOST_CLASSES:,} labels. Is data.columns.label the right one?"
                )
            self.numbers[label] = len(self.numbers)
            self.places.append(place)
        return self.numbers[label]

    def ordered(self, trained: set[int], config: Mapping[str, Any], notes: Notes) -> list[str]:
        """Those that training sees: in the model's own order if it has just these, and else sorted."""
        names = [name for name, number in self.numbers.items() if number in trained]
        if len(names) < 2:
            raise InputError(f"Every training example has the label {names[0]!r}. A classifier needs two or more.")
        for folded, count in Counter(name.casefold() for name in names).items():
            if count > 1:
                alike = " and ".join(repr(name) for name in names if name.casefold() == folded)
                notes.warn(f"The labels {alike} differ only in case, and are taken as different classes.")
        own = config.get("id2label") or {}
        if sorted(known := [name_of(str(own[key])) for key in sorted(own, key=int)]) == sorted(names):
            return known
        return sorted(names, key=float if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names) else None)

    def refuse_unseen(self, split: str, found: set[int], names: list[str], is_sampled: bool) -> None:
        for name, number in self.numbers.items():
            if number in found and name not in names:
                mend = "Raise data.max_train_examples" if is_sampled else "Add training rows for it, or remove it"
                raise InputError(
                    f"{self.places[number]}: data.{split} has the label {name!r}, which no training example has. "
                    f"{mend}. {suggest(name, names)}".strip()
                )
