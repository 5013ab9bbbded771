"""Keeps a split's labels beside its tokens.

A pool stores one number for each example. The split's description says what each number stands for.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sweeper.data.labels.names import class_key
from sweeper.data.rows.examples import Label

_NO_CLASS = -1  # a name that the model was not trained on


def describe(classes: list[str], pool_labels: Sequence[Label]) -> dict[str, Any]:
    """Returns that part of the description. `classes` are in the model's order, and a regression has none."""
    if not classes:
        return {"values": pool_labels}
    number_of = {class_key(name): number for number, name in enumerate(classes)}
    entries: list[int | list[int]] = []
    for label in pool_labels:
        if isinstance(label, tuple):
            entries.append(sorted({number_of.get(class_key(name), _NO_CLASS) for name in label}))
        else:
            entries.append(number_of.get(class_key(str(label)), _NO_CLASS))
    return {"labels": classes, "classes": entries}


class Labels:
    """Reads the label of each of a split's examples."""

    def __init__(self, description: Mapping[str, Any], numbers: np.ndarray) -> None:
        self.classes: list[str] = description.get("labels", [])
        self._entries = description["classes" if self.classes else "values"]
        self._numbers = numbers
        self.is_multilabel = isinstance(self._entries[0], list)

    def _entry(self, example: int) -> Any:
        return self._entries[self._numbers[example]]

    def classes_of(self, example: int) -> list[int]:
        """Returns the numbers of an example's classes."""
        if not self.classes:
            return []
        entry = self._entry(example)
        return list(entry) if self.is_multilabel else [entry]

    def is_known(self, example: int) -> bool:
        """Returns whether the model has all of an example's classes. Only in a whole pool may it lack one."""
        return _NO_CLASS not in self.classes_of(example)

    def label(self, example: int) -> Label:
        """Returns an example's label as its row has it, with "" for a class that the model lacks."""
        if not self.classes:
            return float(self._entry(example))
        names = tuple("" if number == _NO_CLASS else self.classes[number] for number in self.classes_of(example))
        return names if self.is_multilabel else names[0]

    def as_targets(self, examples: np.ndarray) -> np.ndarray:
        """Returns these examples' labels as transformers takes them: classes, multi-hot vectors or numbers."""
        if not self.is_multilabel:
            return np.array([self._entry(example) for example in examples], np.int64 if self.classes else float)
        vectors = np.zeros((len(examples), len(self.classes)))
        for vector, example in zip(vectors, examples.tolist(), strict=True):
            vector[self._entry(example)] = 1
        return vectors

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Holds how many examples have each class."""
        numbers = [number for example in range(len(self._numbers)) for number in self.classes_of(example)]
        return np.bincount(np.array(numbers, int), minlength=len(self.classes))

    def content(self) -> bytes:
        """Returns all that tells these labels from others, for a digest."""
        examples = np.arange(len(self._numbers))
        if self.is_multilabel:
            entries = repr([self._entry(example) for example in examples.tolist()]).encode()
        else:
            entries = self.as_targets(examples).tobytes()
        return entries + repr(self.classes).encode()
