"""The examples that a model answers: each one's prompt, reference and columns, in the order in which they are asked."""

import datetime
import functools
import itertools
import json
import math
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.data.rows.row import Literal, column_key
from sweeper.data.tokens.token_files import Encoded, Split
from sweeper.protocol.examples import Question

_MOST_CONTINUED = 128  # tokens of a plain text's beginning, and of the rest as its reference
_ROOM = 1.5  # times the longest reference: a right answer may be wordier
_LEAST_ROOM = 128  # tokens: the untuned model does not know yet how short the answers are


class Spool:
    """Holds a pool's rows on disk until it is known which of them are held out."""

    def __init__(self, folder: Path) -> None:
        self.file, self.ends = tempfile.TemporaryFile(dir=folder), array("q", [0])  # noqa: SIM115

    def passing(self, examples: Iterable[Encoded]) -> Iterator[Encoded]:
        for example in examples:
            asked = example.asked and pickle.dumps((*example.asked, example.answer))
            self.ends.append(self.ends[-1] + self.file.write(asked or b""))
            yield example

    def write(self, path: Path, rows: np.ndarray, seed: int, markers: Iterable[str]) -> None:
        """`rows` are a split's examples in the pool. A reference loses the `markers` that end it, as an answer does."""
        ends = tuple(markers)
        with path.open("w", encoding="utf-8") as file:
            # One for each row, however many examples a template makes of it.
            asked = [number for number, row in enumerate(rows) if self.ends[row + 1] > self.ends[row]]
            for number in map(asked.__getitem__, asking_order(len(asked), seed)):
                start, end = self.ends[rows[number] : rows[number] + 2]
                self.file.seek(start)
                prompt, fields, reference = pickle.loads(self.file.read(end - start))
                while (rest := reference.rstrip()).endswith(ends):
                    reference = next(rest.removesuffix(marker) for marker in ends if rest.endswith(marker))
                columns = {column_key(name): value for name, value in fields.items()} | fields
                file.write(json.dumps([number, prompt, reference, _plain(columns)]) + "\n")


def asking_order(count: int, seed: int) -> list[int]:
    return list(np.random.RandomState(seed).permutation(count).tolist())


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Literal) and len(value) < 100:
        return json.loads(value)
    if isinstance(value, Decimal | datetime.date | datetime.time | datetime.timedelta):
        return float(value) if isinstance(value, Decimal) else str(value)
    return value if isinstance(value, str | int | float) else None  # such as an image's bytes


def prompt_ids(split: Split, row: int) -> np.ndarray:
    """Plain text has no prompt, and is continued from its beginning."""
    example = split[row]
    is_text = not (example.prompt_length or split.answer(row))
    return example.ids[: min(len(example.ids) // 2, _MOST_CONTINUED) if is_text else example.prompt_length]


def reference_lengths(split: Split, questions: Iterable[Question]) -> list[int]:
    """In tokens, with the one that stops the answer."""
    lengths = []
    for question in questions:
        length = int(split.first_lengths[question.row]) - len(prompt_ids(split, question.row))
        lengths.append(length if split.answer(question.row) else min(length, _MOST_CONTINUED))
    return lengths


def most_new_tokens(setting: int | str, split: Split, questions: Iterable[Question]) -> int:
    """What `sweep.generation.max_new_tokens` allows an answer to these questions."""
    if isinstance(setting, int):
        return setting
    return max(_LEAST_ROOM, math.ceil(_ROOM * max(reference_lengths(split, questions), default=0)))


def read(path: Path, split: Split, tokenizer: Path, most: int) -> list[Question]:
    """The first `most`. Where the file has no prompt, as for plain text, it is decoded from the tokens."""
    with path.open(encoding="utf-8") as file:
        found = list(map(json.loads, itertools.islice(file, most)))
    keys, decoder, questions = split.keys(), functools.cache(lambda: _decoder(tokenizer)), []
    for row, prompt, reference, columns in found:
        ids = prompt_ids(split, row)
        prompt = decoder()(ids, not reference) if prompt is None else prompt
        if not (reference or split[row].prompt_length):
            reference = decoder()(split[row].ids[: len(ids) + _MOST_CONTINUED], True).removeprefix(prompt)
        questions.append(Question(row, int(keys[row]), prompt, reference, columns))
    return questions


def _decoder(folder: Path) -> Callable[[np.ndarray, bool], str]:
    from tokenizers import Tokenizer

    if not (folder / "tokenizer.json").exists():
        return lambda ids, skips_special: ""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda ids, skips_special: str(tokenizer.decode(ids.tolist(), skip_special_tokens=skips_special))
