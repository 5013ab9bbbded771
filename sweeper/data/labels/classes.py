"""Numbers the labels of a study's rows as they come, and settles which are its classes."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sweeper.data.labels import suspicion
from sweeper.data.labels.cells import KEEP_AS_CLASSES
from sweeper.data.labels.names import class_key, name_of, names_in
from sweeper.data.notes import Notes
from sweeper.data.rows.examples import Label, label_text
from sweeper.errors import InputError, suggest
from sweeper.spec.objectives import CLASSIFICATION, MULTILABEL, TrainingObjective

MOST_CLASSES = 5000


class Classes:
    """Holds the distinct labels so far. Under `multilabel` each is a set of names, and under `regression` a number."""

    def __init__(self, task: TrainingObjective, notes: Notes, trusts_names: bool) -> None:
        """With `trusts_names`, no name is suspected of being several, or a grade."""
        self.task = task
        self.notes = notes
        self.trusts_names = trusts_names
        self.labels: list[Label] = []  # by number
        self._numbers: dict[Label, int] = {}
        self._places: dict[str, str] = {}  # of each name's first row

    def number(self, label: Label, place: str) -> int:
        """Returns the label's number, and gives a new label the next one."""
        if label not in self._numbers:
            self._numbers[label] = len(self.labels)
            self.labels.append(label)
            for name in names_in(label):
                self._places.setdefault(name, place)
            if len(self._places) > MOST_CLASSES:
                self.check(self.labels)
                raise InputError(
                    f"{place}: there are over {MOST_CLASSES:,} labels. Is data.columns.label the right one?"
                )
        return self._numbers[label]

    def check(self, labels: list[Label]) -> None:
        """Refuses the training examples' labels if they are not what the objective takes, or are all the same."""
        if len(set(labels)) == 1:
            raise all_alike(labels[0])
        if self.trusts_names:
            return
        counts = Counter(name for label in labels for name in names_in(label))
        if self.task is CLASSIFICATION and (found := suspicion.of_classes(counts)):
            objectives = " or ".join(objective.name for objective in found.objectives)
            self._raise_or_warn(found, f"To learn it as such, write under train: objective: {objectives}")
        none_was_split = all(len(names_in(label)) < 2 for label in labels)
        if self.task is MULTILABEL and none_was_split and (found := suspicion.joined(counts)):
            self._raise_or_warn(found, "Join a row's labels with commas, or write them as a list.")

    def _raise_or_warn(self, found: suspicion.Suspicion, fix: str) -> None:
        message = f"{self._places[found.label]}: {found.sentence()} {fix}\n  {KEEP_AS_CLASSES}"
        if found.is_certain:
            raise InputError(message)
        self.notes.warn(message)

    def ordered(self, labels: Iterable[Label], config: Mapping[str, Any]) -> list[str]:
        """Returns the classes in these labels: in the model's own order if it has just these, and else sorted."""
        names = self._one_spelling_each(name for label in labels for name in names_in(label))
        if len(names) == 1 and self.task is CLASSIFICATION:
            raise all_alike(names[0])
        _warn_of_case(names, self.notes)
        id2label = config.get("id2label") or {}
        model_names = [name_of(str(id2label[key])) for key in sorted(id2label, key=int)]
        if sorted(model_names) == sorted(names):
            return model_names
        if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names):
            return sorted(names, key=float)
        return sorted(names)

    def _one_spelling_each(self, names: Iterable[str]) -> list[str]:
        """Returns each class once, in its commonest spelling."""
        by_key: dict[str, str] = {}
        for name, _ in Counter(names).most_common():
            kept = by_key.setdefault(class_key(name), name)
            if kept != name:
                self.notes.warn(f"The label {name!a} is another spelling of {kept!a}, and is taken as that class.")
        return list(by_key.values())

    def refuse_unseen(self, split: str, labels: list[Label], classes: list[str], is_sampled: bool) -> None:
        """Refuses a split whose `labels` have a name that is none of the `classes`."""
        known = set(map(class_key, classes))
        for label in dict.fromkeys(labels):
            for name in names_in(label):
                if class_key(name) not in known:
                    fix = "Raise data.max_train_examples" if is_sampled else "Add training rows for it, or remove it"
                    raise InputError(
                        f"{self._places[name]}: data.{split} has the label {name!r}, which no training example has. "
                        f"{fix}. {suggest(name, classes)}".strip()
                    )


def all_alike(label: Label) -> InputError:
    return InputError(f"Every training example has the label {label_text(label)!r}. A model needs two or more.")


def _warn_of_case(names: list[str], notes: Notes) -> None:
    for folded, count in Counter(name.casefold() for name in names).items():
        if count > 1:
            alike = " and ".join(repr(name) for name in sorted(names) if name.casefold() == folded)
            notes.warn(f"The labels {alike} differ only in case, and are taken as different classes.")


def strata(labels: list[Label]) -> np.ndarray | None:
    """Numbers the groups of which a sample should keep each one's share: an example is in that of its rarest class."""
    keys = [[class_key(name) for name in names_in(label)] for label in labels]
    counts = Counter(key for example_keys in keys for key in example_keys)
    if not counts:
        return None
    by_rarity = {key: place for place, key in enumerate(sorted(counts, key=counts.__getitem__))}
    return np.array([min(map(by_rarity.__getitem__, example_keys), default=len(counts)) for example_keys in keys])
