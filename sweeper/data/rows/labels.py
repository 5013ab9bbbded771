"""Reads labelled texts, and settles their classes."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from sweeper.data.notes import Notes
from sweeper.data.rows.examples import Dropped, Labelled
from sweeper.data.rows.fields import Fields
from sweeper.errors import InputError, suggest

MOST_CLASSES = 5000


def read_labelled(fields: Fields) -> Labelled | Dropped:
    if isinstance(fields.get("label"), list):
        raise fields.row.error(f"{fields.name('label')} is a list, but an example has exactly one label.")
    text = fields.text("text")
    text_pair = fields.text("text_pair")
    label = name_of(fields.text("label"))
    if not label:
        return Dropped("rows were dropped: they have no label")
    if not (text + text_pair).strip():
        return Dropped("rows were dropped: they have no text")
    return Labelled(text, text_pair or None, label)


def name_of(label: str) -> str:
    """Returns a label in its one spelling. A spreadsheet saves true as TRUE, and pandas may save 1 as 1.0."""
    label = label.strip()
    if label.lower() in ("true", "false"):
        return label.lower()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)


class Classes:
    """Holds the labels so far, numbered as they came."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.places: list[str] = []  # of each one's first row

    def number(self, label: str, place: str) -> int:
        """Returns the label's number, and gives a new label the next one."""
        if label not in self.numbers:
            if len(self.numbers) == MOST_CLASSES:
                raise InputError(
                    f"{place}: there are over {MOST_CLASSES:,} labels. Is data.columns.label the right one?"
                )
            self.numbers[label] = len(self.numbers)
            self.places.append(place)
        return self.numbers[label]

    def ordered(self, trained: set[int], config: Mapping[str, Any], notes: Notes) -> list[str]:
        """Returns the labels that training sees: in the model's own order if it has just these, and else sorted."""
        names = [name for name, number in self.numbers.items() if number in trained]
        if len(names) < 2:
            raise InputError(f"Every training example has the label {names[0]!r}. A classifier needs two or more.")
        _warn_of_case(names, notes)
        id2label = config.get("id2label") or {}
        model_names = [name_of(str(id2label[key])) for key in sorted(id2label, key=int)]
        if sorted(model_names) == sorted(names):
            return model_names
        if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names):
            return sorted(names, key=float)
        return sorted(names)

    def refuse_unseen(self, split: str, numbers: set[int], trained_names: list[str], is_sampled: bool) -> None:
        """Refuses a split that has a label which no training example has. `numbers` are those of its labels."""
        for name, number in self.numbers.items():
            if number in numbers and name not in trained_names:
                fix = "Raise data.max_train_examples" if is_sampled else "Add training rows for it, or remove it"
                raise InputError(
                    f"{self.places[number]}: data.{split} has the label {name!r}, which no training example has. "
                    f"{fix}. {suggest(name, trained_names)}".strip()
                )


def _warn_of_case(names: list[str], notes: Notes) -> None:
    for folded, count in Counter(name.casefold() for name in names).items():
        if count > 1:
            alike = " and ".join(repr(name) for name in names if name.casefold() == folded)
            notes.warn(f"The labels {alike} differ only in case, and are taken as different classes.")
