"""Stores and reads what a model is asked: each example's prompt, reference and columns, in the order of asking."""

import datetime
import functools
import itertools
import json
import math
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.data.rows.row import JsonNumber, column_key
from sweeper.data.tokens.token_files import Encoded, Split, asked_file
from sweeper.protocol.examples import Question

_MOST_CONTINUED = 128  # tokens of a plain text's beginning, and of the rest as its reference
_ROOM = 1.5  # times the longest reference: a right answer may be wordier
_LEAST_ROOM = 128  # tokens: the untuned model does not know yet how short the answers are
_LEAST_ROOM_TO_REASON = 512  # for `grpo`, whose references may be no more than the result. It is TRL's default


class Spool:
    """Holds a pool's rows on disk until it is known which of them are held out."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._offsets = array("q", [0])  # where each example begins in the file, and where the last one ends

    def close(self) -> None:
        self._file.close()

    def record(self, examples: Iterable[Encoded]) -> Iterator[Encoded]:
        """Yields the examples, and keeps the question of each one that a model may be asked."""
        for example in examples:
            size = 0
            if example.asked:
                answers = [example.answer, *example.asked.other_answers]
                size = self._file.write(pickle.dumps((example.asked.prompt, example.asked.fields, answers)))
            self._offsets.append(self._offsets[-1] + size)
            yield example

    def write_questions(self, path: Path, rows: np.ndarray, seed: int, markers: tuple[str, ...]) -> None:
        """Writes the questions of a split, whose examples in the pool are `rows`.

        A reference loses the `markers` that end it, as an answer does.
        """
        # Each row of the file has one question, however many examples a template makes of it.
        asked = [number for number, row in enumerate(rows) if self._offsets[row + 1] > self._offsets[row]]
        with path.open("w", encoding="utf-8") as file:
            for position in asking_order(len(asked), seed):
                number = asked[position]
                prompt, fields, answers = self._read(rows[number])
                reference, *others = (_without_end_markers(answer, markers) for answer in answers)
                file.write(json.dumps([number, prompt, reference, _columns(fields), *others]) + "\n")

    def _read(self, row: int) -> Any:
        start, end = self._offsets[row : row + 2]
        self._file.seek(start)
        return pickle.loads(self._file.read(end - start))


def keep_asked(examples: Iterable[Encoded], pool: Path, markers: tuple[str, ...]) -> Iterator[Encoded]:
    """Yields the examples, and writes each one's question beside the pool: `grpo` asks its training rows too."""
    with asked_file(pool).open("w", encoding="utf-8") as file:
        for example in examples:
            asked = example.asked
            assert asked is not None
            answers = [example.answer, *asked.other_answers]
            reference, *others = (_without_end_markers(answer, markers) for answer in answers)
            entry = [asked.prompt, reference, _columns(asked.fields), asked.place, _as_json(asked.given), *others]
            file.write(json.dumps(entry) + "\n")
            yield example


class AskedRows:
    """Reads the question of any example of a `grpo` split. Only the places of the lines are held in memory."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.keys = split.keys()
        self.file = asked_file(split.pool)
        with self.file.open("rb") as lines:
            self.offsets = array("q", itertools.accumulate(map(len, lines), initial=0))

    def __getitem__(self, row: int) -> Question:
        with self.file.open("rb") as lines:
            lines.seek(self.offsets[self.split.pool_row(row)])
            prompt, reference, columns, place, given, *others = json.loads(lines.readline())
        group = int(self.keys[row])
        return Question(
            row, group, prompt, reference, columns, place=place, given=given, other_references=others or None
        )


def _columns(fields: dict[str, Any]) -> Any:
    """Returns a row's cells by their names as written, and as they are looked up."""
    return _as_json({column_key(name): value for name, value in fields.items()} | fields)


def _without_end_markers(text: str, markers: tuple[str, ...]) -> str:
    while text.rstrip().endswith(markers):
        text = text.rstrip()
        last = next(marker for marker in markers if text.endswith(marker))
        text = text.removesuffix(last)
    return text


def asking_order(count: int, seed: int) -> list[int]:
    return list(np.random.RandomState(seed).permutation(count).tolist())


def _as_json(value: Any) -> Any:
    """Returns a cell in JSON's types. What has none of them, such as an image's bytes, becomes None."""
    if isinstance(value, dict):
        return {str(name): _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, JsonNumber) and len(value) < 100:
        return json.loads(value)
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if isinstance(value, str | int | float):
        return value
    return None


def prompt_ids(split: Split, row: int) -> np.ndarray:
    """Returns the tokens that a model is given to answer. Plain text has no prompt, so its beginning is given."""
    example = split[row]
    if example.prompt_length or split.answer(row):
        return example.ids[: example.prompt_length]
    return example.ids[: min(len(example.ids) // 2, _MOST_CONTINUED)]


def reference_lengths(split: Split, questions: Iterable[Question]) -> list[int]:
    """Returns each reference's number of tokens, with the one that stops the answer."""
    lengths = []
    for question in questions:
        length = int(split.first_lengths[question.row]) - len(prompt_ids(split, question.row))
        if not split.answer(question.row):  # plain text
            length = min(length, _MOST_CONTINUED)
        lengths.append(length)
    return lengths


def most_new_tokens(setting: int | str, split: Split, questions: Iterable[Question]) -> int:
    """Returns how many tokens `sweep.generation.max_new_tokens` allows an answer to these questions."""
    if isinstance(setting, int):
        return setting
    longest = max(reference_lengths(split, questions), default=0)
    least = _LEAST_ROOM_TO_REASON if split.has_prompts else _LEAST_ROOM
    return max(least, math.ceil(_ROOM * longest))


def read(path: Path, split: Split, tokenizer: Path, most: int) -> list[Question]:
    """Returns the first `most` questions. Where the file has no prompt, as for plain text, it is decoded."""
    with path.open(encoding="utf-8") as file:
        entries = [json.loads(line) for line in itertools.islice(file, most)]
    if split.has_prompts:
        asked = AskedRows(split)
        return [asked[row] for row, *_ in entries]
    keys = split.keys()
    decoder = _Decoder(tokenizer)
    questions = []
    for row, prompt, reference, columns, *others in entries:
        ids = prompt_ids(split, row)
        if prompt is None:
            prompt = decoder.decode(ids, skip_special_tokens=not reference)
        if not reference and not split[row].prompt_length:
            continued = decoder.decode(split[row].ids[: len(ids) + _MOST_CONTINUED], skip_special_tokens=True)
            reference = continued.removeprefix(prompt)
        questions.append(Question(row, int(keys[row]), prompt, reference, columns, other_references=others or None))
    return questions


class _Decoder:
    """Loads a saved tokenizer when it is first needed. Without a `tokenizer.json`, every text is empty."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "tokenizer.json"

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self.file))

    def decode(self, ids: np.ndarray, skip_special_tokens: bool) -> str:
        if not self.file.exists():
            return ""
        return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens=skip_special_tokens))
