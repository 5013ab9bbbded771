"""The rows that all of a study's variants answer, whole. They are chosen once, and kept as files beside the tokens."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.data import sampling
from sweeper.data.fingerprints import Inputs
from sweeper.data.prepare import cached
from sweeper.data.prepared import Prepared
from sweeper.data.readers import sources
from sweeper.data.rows.examples import Conversation, Document, Example, Labelled, Pair
from sweeper.data.rows.formats import RowParser
from sweeper.data.rows.row import JsonNumber, Row, as_text
from sweeper.data.tokens import token_files
from sweeper.data.tokens.encoder import SHORTENED, SPLIT, TRUNCATED
from sweeper.data.tokens.pools import Reader
from sweeper.errors import InputError
from sweeper.models.model_files import ModelFiles
from sweeper.spec.settings import Spec

Rows = list[tuple[int, Row]]  # each with the number of its file, since each file may have its own columns
_CANDIDATES = 4  # times `max_eval_examples` are tried, so that enough are left


def choose(variants: Mapping[str, tuple[Spec, ModelFiles]], failed: Callable[[str, InputError], None]) -> Prepared:
    """A share is held out of the first variant's training data."""
    spec = next(iter(variants.values()))[0]
    names = {key: Inputs(own, files.commit).folder_name() for key, (own, files) in variants.items()}

    def build(into: Prepared) -> None:
        data, held = spec.built_in()[1], _held_out(spec)
        whole = dict[str, set[int]]()
        for key, name in names.items():
            try:
                whole[name] = whole[name] if name in whole else _fitting(*variants[key], held["eval"][0])
            except InputError as error:
                failed(key, error)
        rows, labels = held["eval"]
        kept = np.array(
            [at for at, (_, row) in enumerate(rows) if all(id(row.fields) in own for own in whole.values())], int
        )
        if not len(kept):
            raise InputError(f"None of the {len(rows):,} eval rows is whole in every variant. Raise data.max_length.")
        left_out = [rows[at][1].place for at in np.setdiff1d(np.arange(len(rows)), kept)]
        kept = sampling.sample(kept, data.max_eval_examples, spec.seed, None if labels is None else labels[kept])
        _write(into.path / "eval", [rows[at] for at in kept], data.encoding)
        if "test" in held:
            _write(into.path / "test", held["test"][0], data.encoding)
        facts = {"rows": len(kept), "left_out": len(left_out), "first_left_out": next(iter(left_out), None)}
        into.summary_file.write_text(json.dumps(facts), encoding="utf-8")
        into.save_manifest()

    return cached(spec, f"eval-{hashlib.sha256(repr(list(names.values())).encode()).hexdigest()[:16]}", build)


def applied(spec: Spec, rows: Prepared) -> Spec:
    """The spec from which a variant's tokens are made."""
    data = spec.built_in()[1]
    changes: dict[str, Any] = {"data.eval": str(rows.path / "eval"), "data.max_eval_examples": None}
    if "test" in data.shares:
        changes["data.test"] = str(rows.path / "test") if (rows.path / "test").exists() else None
    if "eval" in data.shares or changes.get("data.test"):  # those rows still stand in data.train
        changes["data.overlap"] = "drop"
    return spec.with_settings(changes)


def check_whole(prepared: Prepared) -> None:
    losses = ("were dropped", TRUNCATED, SPLIT, SHORTENED)
    for note in prepared.summary()["notes"]:
        if note["source"] == "eval" and any(loss in note["what"] for loss in losses):
            raise InputError(
                f"it cannot answer all of the study's eval examples whole: {note['count']:,} {note['what']}. "
                "Raise its data.max_length, or start another study."
            )


def describe(rows: Prepared) -> str:
    facts = rows.summary()
    line = f"Every variant answers the same {facts['rows']:,} eval rows."
    if facts["left_out"]:
        line += f" {facts['left_out']:,} more are left out for all, since a variant would cut or drop them"
        line += f" (first: {facts['first_left_out']})."
    return line


def _parsed(spec: Spec, split: str) -> Iterator[tuple[int, Row, Example]]:
    data = spec.built_in()[1]
    parser = RowParser(data, task=spec.train.task)
    held_out = sources.held_out_files(data, split)
    files = itertools.chain.from_iterable(
        sources.read_source(source, split, parser.recognises, data.encoding, held_out=held_out)
        for source in data.sources(split)
    )
    for number, rows in enumerate(files):
        yield from ((number, row, example) for row, example in parser.examples(rows))


def _held_out(spec: Spec) -> dict[str, tuple[Rows, np.ndarray | None]]:
    """The eval rows, and the test rows if they are a share, with their labels."""
    data = spec.built_in()[1]
    chosen = {}  # by split: the source, the numbers of the rows there, and all of that source's labels
    if data.shares:
        keys, labels = _keys_and_labels(spec, "train")
        for name, numbers in sampling.divide(keys, data.shares, labels).items():
            if name != "train":
                chosen[name] = "train", numbers, labels
    if "eval" not in data.shares:
        keys, labels = _keys_and_labels(spec, "eval")
        chosen["eval"] = "eval", np.arange(len(keys)), labels
    found = {}
    for name, (source, numbers, labels) in chosen.items():
        if name == "eval" and data.max_eval_examples:
            own = None if labels is None else labels[numbers]
            numbers = sampling.sample(numbers, _CANDIDATES * data.max_eval_examples, spec.seed, own)
        wanted = set(numbers.tolist())
        rows = [(file, row) for at, (file, row, _) in enumerate(_parsed(spec, source)) if at in wanted]
        found[name] = rows, None if labels is None else labels[numbers]
    return found


def _keys_and_labels(spec: Spec, split: str) -> tuple[np.ndarray, np.ndarray | None]:
    """By the prompts as the file has them, which no template or tokenizer changes."""
    keys = []
    labels = []
    for _, _, example in _parsed(spec, split):
        keys.append(token_files.key_of(_prompt(example), spec.seed))
        if isinstance(example, Labelled):
            labels.append(example.label)
    if not keys:
        raise InputError(f"Nothing is left of data.{split}. To see why, run sweeper data without the variants.")
    return np.array(keys, np.uint64), np.unique(labels, return_inverse=True)[1] if labels else None


def _prompt(example: Example) -> str:
    if isinstance(example, Document | Labelled):
        return example.text + (getattr(example, "text_pair", None) or "")
    if isinstance(example, Pair):
        return example.prompt or example.completion
    if isinstance(example, Conversation):
        asked = next((at for at, turn in enumerate(example.messages) if turn["role"] == "user"), len(example.messages))
        first = next(
            (
                at
                for at, turn in enumerate(example.messages)
                if at > asked and turn["role"] == "assistant" and not turn.get("untrained")
            ),
            None,
        )
        return json.dumps([turn["content"] for turn in example.messages[:first]])
    return _prompt(example.chosen)


def _fitting(spec: Spec, files: ModelFiles, rows: Rows) -> set[int]:
    """The ids of the fields of those rows that this variant leaves whole."""
    strict = spec.with_settings({} if spec.built_in()[1].too_long == "error" else {"data.too_long": "drop"})
    found = set()
    with Reader(strict, files, Inputs(spec, files.commit).adapter) as reader:
        for _, own in itertools.groupby(rows, lambda each: each[0]):
            examples = reader.parser.examples(row for _, row in own)
            while batch := list(itertools.islice(examples, 256)):
                found |= {id(each.asked[1]) for each in reader.encode(batch) if each.asked}
    if not found:
        raise InputError("it would cut or drop every eval row. Raise its data.max_length.")
    return found


def _write(folder: Path, rows: Rows, encoding: str) -> None:
    folder.mkdir()
    for number, own in itertools.groupby(rows, lambda each: each[0]):
        text = "".join(f"{_json(row.fields)}\n" for _, row in own)
        (folder / f"{number:06}.jsonl").write_text(text, encoding="ascii" if encoding == "auto" else encoding)


def _json(value: Any) -> str:
    """With each number as it was typed."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(str(name))}: {_json(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, JsonNumber):
        return str(value)
    return json.dumps(value if value is None or isinstance(value, int | float) else as_text(value))
