"""Chooses the eval rows that all of a study's variants answer whole, and keeps them as files beside the tokens."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sweeper.data import sampling
from sweeper.data.fingerprints import Inputs
from sweeper.data.labels.classes import strata
from sweeper.data.prepare import cached
from sweeper.data.prepared import Prepared
from sweeper.data.readers import sources
from sweeper.data.rows.examples import Conversation, Document, Example, Labelled, Pair, Prompt
from sweeper.data.rows.formats import RowParser
from sweeper.data.rows.row import JsonNumber, Row, as_text
from sweeper.data.tokens import token_files
from sweeper.data.tokens.pools import Reader
from sweeper.errors import InputError
from sweeper.models.model_files import ModelFiles
from sweeper.protocol.keys import Keyed
from sweeper.spec.settings import Spec

_CANDIDATES = 4  # times `max_eval_examples` are tried, so that enough are left
_BATCH_SIZE = 256  # rows that are tokenised at once

Variants = Mapping[str, tuple[Spec, ModelFiles]]  # by their keys
Failed = Callable[[str, InputError], None]  # is told the key of a variant that cannot read the rows, and why


@dataclass(frozen=True)
class Counts(Keyed, keys="rows left_out first_left_out"):
    """Says how many eval rows were chosen, and how many were left out: this is their folder's `summary.json`."""

    rows: int
    left_out: int
    first_left_out: str | None  # that row's place


class _FileRow(NamedTuple):
    file_number: int  # each file may have its own columns
    row: Row


@dataclass(frozen=True)
class _HeldOut:
    """Holds the rows of a split, and for a classifier, each one's stratum."""

    rows: list[_FileRow]
    labels: np.ndarray | None


def choose(variants: Variants, failed: Failed) -> Prepared:
    """Returns the folder of the rows, and makes it if need be. A share is held out of the first variant's data."""
    spec, _ = next(iter(variants.values()))
    token_folders = {}
    for key, (variant_spec, files) in variants.items():
        token_folders[key] = Inputs(variant_spec, files.commit).folder_name()

    def build(into: Prepared) -> None:
        held_out = _held_out(spec)
        is_whole = _whole_in_all(held_out["eval"].rows, variants, token_folders, failed)
        _save(into, spec, held_out, is_whole)

    digest = hashlib.sha256(repr(list(token_folders.values())).encode()).hexdigest()[:16]
    return cached(spec, f"eval-{digest}", build)


def applied(spec: Spec, rows: Prepared) -> Spec:
    """Returns the spec from which a variant's tokens are made: it names the shared rows as its sources."""
    _, data = spec.built_in()
    changes: dict[str, Any] = {"data.eval": str(rows.path / "eval"), "data.max_eval_examples": None}
    if "test" in data.shares:
        test = rows.path / "test"
        changes["data.test"] = str(test) if test.exists() else None
    if "eval" in data.shares or changes.get("data.test"):  # those rows still stand in data.train
        changes["data.overlap"] = "drop"
    return spec.with_settings(changes)


def read_counts(rows: Prepared) -> Counts:
    return Counts.from_json(rows.summary_json())


def describe(rows: Prepared) -> str:
    counts = read_counts(rows)
    line = f"Every variant answers the same {counts.rows:,} eval rows."
    if counts.left_out:
        line += f" {counts.left_out:,} more are left out for all, since a variant would cut or drop them"
        line += f" (first: {counts.first_left_out})."
    return line


def _held_out(spec: Spec) -> dict[str, _HeldOut]:
    """Returns the candidates for the eval rows, and the test rows if they are a share, by their split's name."""
    _, data = spec.built_in()
    held_out = {}
    if data.shares:
        keys, labels = _keys_and_labels(spec, "train")
        for split, numbers in sampling.divide(keys, data.shares, labels).items():
            if split == "eval":
                held_out[split] = _candidates(spec, "train", numbers, labels)
            elif split == "test":
                held_out[split] = _read_rows(spec, "train", numbers, labels)
    if "eval" not in data.shares:
        keys, labels = _keys_and_labels(spec, "eval")
        held_out["eval"] = _candidates(spec, "eval", np.arange(len(keys)), labels)
    return held_out


def _candidates(spec: Spec, source: str, numbers: np.ndarray, labels: np.ndarray | None) -> _HeldOut:
    """Reads as many of these rows as are worth trying on every variant."""
    _, data = spec.built_in()
    if data.max_eval_examples:
        count = _CANDIDATES * data.max_eval_examples
        numbers = sampling.sample(numbers, count, spec.seed, _labels_at(labels, numbers))
    return _read_rows(spec, source, numbers, labels)


def _read_rows(spec: Spec, source: str, numbers: np.ndarray, labels: np.ndarray | None) -> _HeldOut:
    """Reads the rows with these numbers from `data.train` or `data.eval`. `labels` are those of all its rows."""
    wanted = set(numbers.tolist())
    rows = [row for number, (row, _) in enumerate(_parsed(spec, source)) if number in wanted]
    return _HeldOut(rows, _labels_at(labels, numbers))


def _labels_at(labels: np.ndarray | None, numbers: np.ndarray) -> np.ndarray | None:
    if labels is None:
        return None
    return np.take(labels, numbers)


def _parsed(spec: Spec, split: str) -> Iterator[tuple[_FileRow, Example]]:
    _, data = spec.built_in()
    parser = RowParser(data, task=spec.train.task)
    held_out = sources.held_out_files(data, split)
    files = itertools.chain.from_iterable(
        sources.read_source(source, split, parser.header_test, data.encoding, held_out=held_out)
        for source in data.sources(split)
    )
    for file_number, rows in enumerate(files):
        for row, example in parser.examples(rows):
            yield _FileRow(file_number, row), example


def _keys_and_labels(spec: Spec, split: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns each row's key, and for a classifier, its stratum.

    The keys are of the prompts as the file has them, which no template or tokenizer changes.
    """
    keys = []
    labels = []
    for _, example in _parsed(spec, split):
        keys.append(token_files.key_of(_prompt(example), spec.seed))
        if isinstance(example, Labelled):
            labels.append(example.label)
    if not keys:
        raise InputError(f"Nothing is left of data.{split}. To see why, run sweeper data without the variants.")
    return np.array(keys, np.uint64), strata(labels)


def _prompt(example: Example) -> str:
    if isinstance(example, Document):
        return example.text
    if isinstance(example, Labelled):
        return example.text + (example.text_pair or "")
    if isinstance(example, Pair):
        return example.prompt or example.completion
    if isinstance(example, Conversation):
        return json.dumps(_before_first_answer(example))
    if isinstance(example, Prompt):
        return _prompt(example.exchange)
    return _prompt(example.chosen)


def _before_first_answer(conversation: Conversation) -> list[Any]:
    """Returns the contents of the messages before the first trained answer to a user."""
    contents = []
    is_asked = False
    for message in conversation.messages:
        if is_asked and message["role"] == "assistant" and not message.get("untrained"):
            break
        if message["role"] == "user":
            is_asked = True
        contents.append(message["content"])
    return contents


def _whole_in_all(
    rows: list[_FileRow], variants: Variants, token_folders: dict[str, str], failed: Failed
) -> np.ndarray:
    """Returns whether each row is whole in every variant. Those that share their tokens are tried once."""
    is_whole = np.ones(len(rows), bool)
    tried = set()
    for key, (spec, files) in variants.items():
        if token_folders[key] in tried:
            continue
        try:
            is_whole &= _whole_in(spec, files, rows)
        except InputError as error:
            failed(key, error)
        else:
            tried.add(token_folders[key])
    if not is_whole.any():
        raise InputError(f"None of the {len(rows):,} eval rows is whole in every variant. Raise data.max_length.")
    return is_whole


def _whole_in(spec: Spec, files: ModelFiles, rows: list[_FileRow]) -> np.ndarray:
    """Returns whether this variant leaves each row whole."""
    _, data = spec.built_in()
    too_long = "error" if data.too_long == "error" else "drop"
    strict = spec.with_settings({"data.too_long": too_long})
    kept = set()  # an encoded example is traced back to its row by the id of their fields
    with Reader(strict, files, Inputs(spec, files.commit).adapter) as reader:
        for _, file_rows in _by_file(rows):
            examples = reader.parser.examples(file_rows)
            while batch := list(itertools.islice(examples, _BATCH_SIZE)):
                kept |= {id(encoded.asked.fields) for encoded in reader.encode(batch) if encoded.asked}
    if not kept:
        raise InputError("it would cut or drop every eval row. Raise its data.max_length.")
    return np.array([id(row.fields) in kept for _, row in rows])


def _by_file(rows: list[_FileRow]) -> Iterator[tuple[int, list[Row]]]:
    for file_number, file_rows in itertools.groupby(rows, lambda row: row.file_number):
        yield file_number, [row for _, row in file_rows]


def _save(into: Prepared, spec: Spec, held_out: dict[str, _HeldOut], is_whole: np.ndarray) -> None:
    """Writes a sample of the whole eval rows, the test rows and the counts."""
    _, data = spec.built_in()
    candidates = held_out["eval"]
    whole = np.flatnonzero(is_whole)
    chosen = sampling.sample(whole, data.max_eval_examples, spec.seed, _labels_at(candidates.labels, whole))
    _write_rows(into.path / "eval", [candidates.rows[number] for number in chosen], data.encoding)
    if "test" in held_out:
        _write_rows(into.path / "test", held_out["test"].rows, data.encoding)
    left_out = [candidates.rows[number].row.place for number in np.flatnonzero(~is_whole)]
    counts = Counts(rows=len(chosen), left_out=len(left_out), first_left_out=next(iter(left_out), None))
    into.summary_file.write_text(json.dumps(counts.to_json()), encoding="utf-8")
    into.save_manifest()


def _write_rows(folder: Path, rows: list[_FileRow], encoding: str) -> None:
    if encoding == "auto":
        encoding = "ascii"
    folder.mkdir()
    for file_number, file_rows in _by_file(rows):
        text = "".join(f"{_json(row.fields)}\n" for row in file_rows)
        (folder / f"{file_number:06}.jsonl").write_text(text, encoding=encoding)


def _json(value: Any) -> str:
    """Returns a value as JSON, with each number as it was typed."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(str(name))}: {_json(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, JsonNumber):
        return str(value)
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    return json.dumps(as_text(value))
