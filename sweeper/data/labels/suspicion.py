"""Tells from all of a file's labels whether they are really classes, or are joined or graded."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sweeper.data.labels.cells import SEPARATORS
from sweeper.spec.objectives import MULTILABEL, REGRESSION, TrainingObjective

_OTHER_SEPARATORS = " /+&\t\n"  # these are common inside a name
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_MOST_GRADES = 20  # so few whole numbers are taken for classes, as stars are
_FEWEST_MEASURES = 5


@dataclass(frozen=True)
class Suspicion:
    label: str  # one that shows it
    what: str  # follows "The label ..."
    objectives: list[TrainingObjective]  # those that would suit, the likeliest first
    is_likely: bool  # If not, the labels are probably classes all the same.
    is_certain: bool = False  # enough to stop a classifier

    def sentence(self) -> str:
        return f"The label {self.label[:60]!r} {self.what}."


def of_classes(counts: Mapping[str, int]) -> Suspicion | None:
    """Takes how many examples have each label."""
    return _graded(counts) or joined(counts)


def _graded(counts: Mapping[str, int]) -> Suspicion | None:
    numbers = [name for name in counts if _NUMBER.fullmatch(name)]
    if 2 * len(numbers) <= len(counts):
        return None
    if any(name.count(",") > 1 for name in counts):  # these are lists of class numbers
        return None
    for name in numbers:
        if "," in name:
            what = "is a number with a decimal comma, or two labels"
            return Suspicion(name, what, [REGRESSION, MULTILABEL], is_likely=True, is_certain=True)
    for name in numbers:
        if not float(name).is_integer():
            return Suspicion(name, "is a grade, not a class", [REGRESSION], is_likely=True, is_certain=True)
    return _many_whole_numbers(numbers, examples=sum(counts.values()))


def _many_whole_numbers(numbers: list[str], examples: int) -> Suspicion | None:
    values = [float(name) for name in numbers]
    are_ids = min(values) in (-1, 0, 1) and len(values) > 0.8 * (max(values) - min(values))
    seldom_repeat = len(values) >= _FEWEST_MEASURES and 2 * len(values) > examples and not are_ids
    if len(values) <= _MOST_GRADES and not seldom_repeat:
        return None
    what = f"is one of {len(values):,} whole numbers, which may measure something"
    return Suspicion(numbers[0], what, [REGRESSION], is_likely=not are_ids, is_certain=seldom_repeat)


def joined(names: Collection[str]) -> Suspicion | None:
    suspicions = [_joined_by(separator, names) for separator in SEPARATORS + _OTHER_SEPARATORS]
    return max(filter(None, suspicions), key=lambda suspicion: suspicion.is_certain, default=None)


def _joined_by(separator: str, names: Collection[str]) -> Suspicion | None:
    parts_of = {name: {part.strip() for part in name.split(separator)} - {""} for name in names}
    several = [name for name in names if len(parts_of[name]) > 1]
    if separator in SEPARATORS:
        uses = Counter(part for parts in parts_of.values() for part in parts)
        with_known_parts = [name for name in several if any(uses[part] > 1 for part in parts_of[name])]
        is_certain = bool(with_known_parts)
        suspects = with_known_parts or several
    else:
        suspects = [name for name in several if parts_of[name] <= parts_of.keys()]
        is_certain = 2 * len(suspects) > len(several)
    if not suspects:
        return None
    what = f"looks like several, joined by {separator!r}"
    if separator not in SEPARATORS:
        what += " in place of a comma"
    return Suspicion(suspects[0], what, [MULTILABEL], is_likely=is_certain, is_certain=is_certain)
