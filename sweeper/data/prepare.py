"""Tokenises a study's data once, into a folder named by a fingerprint of everything that shapes it."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from sweeper.data import models, sources, splitting, tokens
from sweeper.data.encoding import Encoder
from sweeper.data.layouts import Example, Layouts
from sweeper.data.models import ModelFiles
from sweeper.data.rows import Row
from sweeper.errors import InputError
from sweeper.protocol import StudyFolder
from sweeper.spec.settings import GENERATED_METRICS, HubSource, Spec

FORMAT = 1
SPLITS = ("train", "eval", "test")
_BATCH_ROWS, _BATCH_CHARACTERS = 512, 500_000


@dataclass(frozen=True)
class Prepared:
    path: Path

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def summary_file(self) -> Path:
        return self.path / "summary.json"

    def summary(self) -> dict[str, Any]:
        return dict(json.loads(self.summary_file.read_text(encoding="utf-8")))

    def split(self, name: str) -> tokens.Split:
        return tokens.Split(self.path, name)


def prepare(spec: Spec, files: ModelFiles) -> Prepared:
    cache = StudyFolder(spec.folder).data
    prepared = Prepared(cache / _fingerprint(spec, files))
    if not prepared.summary_file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "lock"):
            if not prepared.summary_file.exists():
                partial = Prepared(cache / "partial")
                for leftover in (partial, prepared):
                    shutil.rmtree(leftover.path, ignore_errors=True)
                partial.path.mkdir()
                _build(spec, files, partial)
                partial.path.rename(prepared.path)
    _check(spec, files, prepared)
    return prepared


def _sources(spec: Spec) -> dict[str, str | HubSource]:
    data = spec.built_in()[1]
    return {name: source for name in SPLITS if isinstance(source := getattr(data, name), str | HubSource)}


def _fingerprint(spec: Spec, files: ModelFiles) -> str:
    model, data = spec.built_in()
    shaping = model.model_dump(include={"pad_token", "added_tokens", "chat_template"})
    digest = hashlib.sha256(json.dumps([FORMAT, spec.seed, files.commit, shaping, data.model_dump()]).encode())
    for source in _sources(spec).values():
        name = source.hub if isinstance(source, HubSource) else source
        for path in sources.files_of(name) if name.startswith("/") else ():
            try:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}.") from None
    return digest.hexdigest()[:16]


def _build(spec: Spec, files: ModelFiles, into: Prepared) -> None:
    model, data = spec.built_in()
    tokenizer = models.load_tokenizer(model, files)
    layouts = Layouts(data)
    rows: dict[str, np.ndarray] = {}
    pools = dict.fromkeys(SPLITS, "train")
    read, notes = {}, []
    for name, source in _sources(spec).items():
        encoder = Encoder(tokenizer, data, files.encoder_decoder)
        read[name] = _tokenise(source, name, layouts, encoder, into.path / name, spec.seed)
        rows[name], pools[name] = np.arange(len(tokens.read_index(into.path / name))), name
        found = [
            {"source": name, "count": count, "what": what, "first": encoder.first_seen.get(what)}
            for what, count in encoder.notes.items()
        ]
        if not len(rows[name]):
            reasons = "".join(f"\n  {describe_note(note)}" for note in found) or " It has no rows."
            raise InputError(f"Nothing is left of data.{name} ({getattr(source, 'hub', source)}).{reasons}")
        notes += found
    keys = tokens.read_index(into.path / "train")["key"]
    for name in ("eval", "test"):
        if isinstance(fraction := getattr(data, name), float):
            left = rows["train"]
            kept, held = splitting.hold_out(keys[left], fraction * (len(keys) / len(left)), name)
            rows["train"], rows[name] = left[kept], left[held]
    for name, chosen in rows.items():
        most = {"train": data.max_train_examples, "eval": data.max_eval_examples}.get(name)
        tokens.write_split(into.path, name, pools[name], splitting.sample(chosen, most, spec.seed))
    tokenizer.save_pretrained(into.tokenizer)
    summary = {"format": "+".join(sorted(layouts.found)), "encoder_decoder": files.encoder_decoder, "rows": read}
    summary |= {**_measure(into, list(rows)), "notes": notes}
    into.summary_file.write_text(json.dumps(summary, indent=1), encoding="utf-8")


def _tokenise(source: str | HubSource, name: str, layouts: Layouts, encoder: Encoder, pool: Path, seed: int) -> int:
    count = 0

    def encoded() -> Iterator[tokens.Encoded]:
        nonlocal count
        for rows in sources.read_source(source, name, layouts.recognises):
            batch: list[tuple[Row, Example]] = []
            size = 0
            for row, example in layouts.examples(rows):
                batch.append((row, example))
                count, size = count + 1, size + sum(len(str(value)) for value in vars(example).values())
                if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                    yield from encoder.encode(batch)
                    batch, size = [], 0
            yield from encoder.encode(batch)

    tokens.write_pool(pool, encoded(), seed)
    return count


def _measure(prepared: Prepared, names: list[str]) -> dict[str, Any]:
    splits = {name: prepared.split(name) for name in names}
    facts: dict[str, Any] = {
        name: {
            "examples": len(split),
            "tokens": int(split.lengths.sum()),
            "target_tokens": int(split.targets.sum()),
            "shortest": int(split.lengths.min()),
            "median": int(np.median(split.lengths)),
            "longest": int(split.lengths.max()),
        }
        for name, split in splits.items()
    }
    facts["overlap"] = int(np.isin(splits["eval"].keys(), splits["train"].keys()).sum())
    if "test" in splits:
        chosen_on = np.concatenate([splits["train"].keys(), splits["eval"].keys()])
        facts["test"]["overlap"] = int(np.isin(splits["test"].keys(), chosen_on).sum())
        facts["test"]["digest"] = splits["test"].digest().hex()[:16]
    facts["digest"] = hashlib.sha256(splits["train"].digest() + splits["eval"].digest()).hexdigest()[:16]
    return facts


def _check(spec: Spec, files: ModelFiles, prepared: Prepared) -> None:
    summary = prepared.summary()
    if spec.sweep.metric in GENERATED_METRICS and "text" in summary["format"]:
        raise InputError(f"sweep.metric {spec.sweep.metric} needs prompts and answers, but the data is plain text.")
    # Rotary and relative positions run past their limit; a learned table of positions crashes there.
    learned = files.config.get("model_type") in ("gpt2", "opt", "gpt_neo", "gpt_bigcode")
    limit = files.config.get("n_positions") or files.config.get("max_position_embeddings")
    longest = max(summary[name]["longest"] for name in SPLITS if name in summary)
    if learned and limit and longest > limit:
        raise InputError(f"An example has {longest:,} tokens, but the model takes {limit:,}. Lower data.max_length.")


def describe_note(note: dict[str, Any]) -> str:
    first = f" (first: {note['first']})" if note["first"] else ""
    return f"data.{note['source']}: {note['count']:,} {note['what']}{first}."


def warnings_of(summary: dict[str, Any]) -> list[str]:
    lines = [describe_note(note) for note in summary["notes"]]
    if summary["overlap"]:
        lines.append(f"{summary['overlap']:,} eval examples share their prompt with a training example.")
    if shared := summary.get("test", {}).get("overlap"):
        lines.append(f"{shared:,} test examples share their prompt with a training or eval example.")
    return lines
