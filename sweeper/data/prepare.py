"""Tokenises a study's data once, into a folder named by a fingerprint of everything that shapes it."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from sweeper import manifest
from sweeper.data import adapters, architectures, models, questions, splitting, tokens
from sweeper.data.chat import facts
from sweeper.data.examples import Example
from sweeper.data.fingerprints import FORMAT, Inputs, Origin
from sweeper.data.formats import RowParser
from sweeper.data.models import ModelFiles
from sweeper.data.notes import Notes, describe
from sweeper.data.readers import sources
from sweeper.data.rows import Row
from sweeper.data.tokenize import Encoder
from sweeper.data.tokenize_pairs import encode_pairs
from sweeper.data.tokenize_texts import TextEncoder
from sweeper.errors import InputError
from sweeper.protocol.examples import Question
from sweeper.protocol.folders import Folder, StudyFolder, entry, write_atomically
from sweeper.spec.settings import SPLITS, HubSource, Spec

_BATCH_ROWS, _BATCH_CHARACTERS = 512, 500_000


class Prepared(Folder):
    tokenizer: Path = entry("tokenizer")
    summary_file: Path = entry("summary.json")
    adapter: Path = entry("adapter")  # a copy of the one that the study goes on from

    def summary(self) -> dict[str, Any]:
        return dict(json.loads(self.summary_file.read_text(encoding="utf-8")))

    def digest(self) -> str:
        """Of the train and eval tokens, and of the adapter."""
        return "+".join(filter(None, map(self.summary().get, ("digest", "adapter"))))

    def split(self, name: str) -> tokens.Split:
        return tokens.Split(self.path, name)

    def reference(self, *settings: object) -> Path:
        """The folder of the untuned model's log-probabilities, under the settings that shape them."""
        return self.path / "-".join(["untuned", *map(str, settings)]).lower()

    def questions_file(self, name: str) -> Path:
        return self.path / f"{name}.questions.jsonl"

    def questions(self, name: str, seed: int, most: int) -> list[Question]:
        return questions.read(self.questions_file(name), self.split(name), self.tokenizer, seed, most)

    def save_summary(self, summary: dict[str, Any]) -> None:
        names = [name for name in SPLITS if (self.path / f"{name}.json").exists()]
        self.summary_file.write_text(json.dumps(summary | _measure(self, names), indent=1), encoding="utf-8")
        (self.path / manifest.NAME).write_text(manifest.text_for(self.path, left_out=["origin.json"]))

    def is_whole(self) -> bool:
        if (self.path / manifest.NAME).exists():
            return manifest.damaged_file(self.path) is None
        try:  # format 1 has no manifest
            summary = self.summary()
            for file in self.tokenizer.glob("*.json"):
                json.loads(file.read_bytes())
            measured = _measure(self, [name for name in SPLITS if name in summary])
            return (self.tokenizer / "tokenizer_config.json").exists() and measured.items() <= summary.items()
        except (OSError, ValueError, LookupError, EOFError):
            return False

    def origin(self) -> Origin | None:
        try:
            return Origin(*map(json.loads((self.path / "origin.json").read_bytes()).get, ("scores", "test")))
        except (OSError, ValueError):
            return None

    def save_origin(self, origin: Origin) -> None:
        write_atomically(self.path / "origin.json", json.dumps({"scores": origin.scores, "test": origin.test}))

    def trained_tokens(self, tokenizer: Any, added_tokens: list[str]) -> list[int]:
        """Those whose embeddings an adapter trains. In format 1, they were the spec's alone."""
        return list(self.summary().get("trained_tokens") or tokenizer.convert_tokens_to_ids(added_tokens))

    def stop_tokens(self, tokenizer: Any) -> list[int]:
        """EOS, and the tokens that end the answers, which in a chat may be others."""
        summary = self.summary()
        if "tokenising" in summary:
            return list(dict.fromkeys([*summary.get("chat", {}).get("stop_tokens", ()), tokenizer.eos_token_id]))
        split = self.split("eval")  # format 1 did not record them
        last = {int(split[row].ids[split[row].mask][-1]) for row in range(min(len(split), 32))}
        return list(dict.fromkeys([*sorted(last & set(tokenizer.added_tokens_decoder)), tokenizer.eos_token_id]))


def prepare(spec: Spec, files: ModelFiles, inputs: Inputs | None = None) -> Prepared:
    architectures.check_objective(spec, files.config)
    inputs = inputs or Inputs(spec, files.commit)

    def build(into: Prepared) -> None:
        with Reader(spec, files, inputs.adapter) as reader:
            _build(reader, files, inputs, into)

    prepared = cached(spec, inputs.folder_name(), build)
    check(spec, files, prepared)
    return prepared


def cached(spec: Spec, name: str, build: Callable[[Prepared], None]) -> Prepared:
    """The folder appears whole or not at all."""
    cache = StudyFolder(spec.folder).data
    prepared = Prepared(cache / name)
    if not prepared.is_whole():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "lock"):
            if not prepared.is_whole():
                partial = Prepared(cache / "partial")
                for leftover in (partial, prepared):
                    shutil.rmtree(leftover.path, ignore_errors=True)
                partial.path.mkdir()
                build(partial)
                partial.path.rename(prepared.path)
    return prepared


class Reader:
    """Reads a spec's sources into pools of tokens."""

    def __init__(self, spec: Spec, files: ModelFiles, tokenizer: Path | None = None) -> None:
        self.spec, self.notes, self.rows = spec, Notes(), dict[str, int]()
        model, self.data = spec.built_in()
        self.task = task = spec.train.task
        self.tokenizer = models.load_tokenizer(model, files, tokenizer, generates=not task.has_head)
        self.parser = RowParser(self.data, self.notes, task)
        self.encoder = Encoder(self.tokenizer, model, self.data, files.encoder_decoder, self.notes)
        self.spools: dict[str, questions.Spool] = {}
        self.is_encoder = task.has_head and architectures.is_encoder(files.config)
        is_whole = self.is_encoder or task.rows == "labels"
        limit = (architectures.encoder_positions if self.is_encoder else architectures.position_limit)(files.config)
        self.texts = TextEncoder(self.encoder, limit, self.is_encoder) if is_whole else None
        self.label_names: list[str] = []

    def encode(self, batch: list[tuple[Row, Example]]) -> Iterator[tokens.Encoded]:
        single = self.texts or self.encoder
        if self.task.rows == "pairs":
            return encode_pairs(self.encoder, single.encode_each, batch, self.task.has_head)
        return single.encode(batch)

    def labels(self, pool: str, rows: np.ndarray, into: Prepared) -> np.ndarray | None:
        return tokens.read_extras(into.path / pool)[rows] if self.task.rows == "labels" else None

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *exception: object) -> None:
        for spool in self.spools.values():
            spool.file.close()

    def write_pool(self, name: str, into: Prepared) -> np.ndarray:
        """Returns the numbers of its examples."""
        self.notes.source, self.rows[name] = name, 0
        examples = self._encoded(name)
        if name != "train" or float in (type(self.data.eval), type(self.data.test)):
            self.spools[name] = questions.Spool(into.path)
            examples = self.spools[name].passing(examples)
        tokens.write_pool(into.path / name, examples, self.spec.seed)
        if not (count := len(tokens.read_index(into.path / name))):
            reasons = "".join(f"\n  {describe(note)}" for note in self.notes.listed() if note["source"] == name)
            shown = ", ".join(each.hub if isinstance(each, HubSource) else each for each in self.data.sources(name))
            raise InputError(f"Nothing is left of data.{name} ({shown}).{reasons or ' It has no rows.'}")
        return np.arange(count)

    def write_split(self, name: str, pool: str, rows: np.ndarray, into: Prepared) -> None:
        facts: dict[str, Any] = {"pairs": True} if self.task.rows == "pairs" else {}
        if self.texts and (labels := self.labels(pool, rows, into)) is not None:
            classes, names = self.texts.classes, self.label_names
            classes.refuse_unseen(name, set(labels.tolist()), names, bool(self.data.max_train_examples))
            numbers = {label: number for number, label in enumerate(names)}
            facts = {"labels": names, "classes": [numbers.get(label, -1) for label in classes.numbers]}
        tokens.write_split(into.path, name, pool, rows, **facts)
        if name != "train":
            markers = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
            self.spools[pool].write(into.questions_file(name), rows, self.spec.seed, filter(str.strip, markers))

    def _encoded(self, name: str) -> Iterator[tokens.Encoded]:
        for source in self.data.sources(name):
            before = self.rows[name]
            for rows in sources.read_source(source, name, self.parser.recognises, self.data.encoding, self.notes.warn):
                batch: list[tuple[Row, Example]] = []
                size = 0
                for row, example in self.parser.examples(self._counted(rows, name)):
                    batch.append((row, example))
                    size += sum(len(str(value)) for value in vars(example).values())
                    if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                        yield from self.encode(batch)
                        batch, size = [], 0
                yield from self.encode(batch)
            if self.rows[name] == before and len(self.data.sources(name)) > 1:
                self.notes.warn(f"data.{name}: {getattr(source, 'hub', source)} has no rows.")

    def _counted(self, rows: Iterator[Row], name: str) -> Iterator[Row]:
        for row in rows:
            self.rows[name] += 1
            yield row


def _build(reader: Reader, files: ModelFiles, inputs: Inputs, into: Prepared) -> None:
    spec, data = reader.spec, reader.data
    has_template = bool(reader.tokenizer.chat_template) and not files.encoder_decoder
    rows = {name: reader.write_pool(name, into) for name in SPLITS if data.sources(name)}
    pools = {name: name if name in rows else "train" for name in SPLITS}
    keys = tokens.read_index(into.path / "train")["key"]
    for name in ("eval", "test"):
        if isinstance(fraction := getattr(data, name), float):
            left = rows["train"]
            share = fraction * (len(keys) / len(left))
            kept, taken = splitting.hold_out(keys[left], share, name, reader.labels("train", left, into))
            rows["train"], rows[name] = left[kept], left[taken]
    if data.overlap == "drop":
        held = [tokens.read_index(into.path / pools[name])["key"][rows[name]] for name in rows if name != "train"]
        is_held = np.isin(keys[rows["train"]], np.concatenate(held))
        if is_held.all():
            raise InputError("Every training example has its prompt in data.eval or data.test, so none is left.")
        if is_held.any():
            reader.notes.warn(f"{is_held.sum():,} training examples are held out: their prompts are in eval or test.")
        rows["train"] = rows["train"][~is_held]
    for name, chosen in rows.items():
        most = {"train": data.max_train_examples, "eval": data.max_eval_examples}.get(name)
        rows[name] = splitting.sample(chosen, most, spec.seed, reader.labels(pools[name], chosen, into))
    if reader.texts and (trained := reader.labels("train", rows["train"], into)) is not None:
        reader.label_names = reader.texts.classes.ordered(set(trained.tolist()), files.config, reader.notes)
    for name, chosen in rows.items():
        reader.write_split(name, pools[name], chosen, into)
    head = _head_facts(reader, [into.split(name) for name in rows]) if reader.task.has_head else {}
    reader.tokenizer.save_pretrained(into.tokenizer)
    found = reader.parser.found
    summary = {"format": "+".join(sorted(found)), "encoder_decoder": files.encoder_decoder, "rows": reader.rows}
    summary |= {"tokenising": FORMAT} | head | (found_facts := facts.gather(reader.encoder, files, found, has_template))
    if inputs.adapter:
        adapters.keep(inputs.adapter, into.adapter)
        trained_tokens = sorted({*found_facts["trained_tokens"], *adapters.trained_tokens(inputs.adapter)})
        summary |= {"adapter": inputs.adapter_digest, "trained_tokens": trained_tokens}
    into.save_origin(inputs.origin())
    into.save_summary(summary | {"notes": reader.notes.listed()})


def _head_facts(reader: Reader, splits: list[tokens.Split]) -> dict[str, Any]:
    """transformers reads a decoder's score at the last token that is not the pad token, so no text may end in that."""
    tokenizer, last = reader.tokenizer, {token for split in splits for token in split.last_tokens()}
    usable = [
        token for token in (tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id) if token is not None
    ]
    pad = next((token for token in usable if token not in last), None)
    if pad not in (None, tokenizer.pad_token_id):
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
    if not reader.is_encoder:
        tokenizer.padding_side = "right"  # a table of positions counts from the first token
    filler = min(set(range(len(last) + 1)) - last) if pad is None else pad
    facts = {"labels": reader.label_names, "pad_id": pad, "filler": filler, "encoder": reader.is_encoder}
    return {"head": facts | {"token_types": bool(reader.texts and reader.texts.has_types)}}


def _measure(prepared: Prepared, names: list[str]) -> dict[str, Any]:
    splits = {name: prepared.split(name) for name in names}
    facts: dict[str, Any] = {
        name: {
            "examples": len(split),
            "tokens": int(split.sizes.sum()),
            "target_tokens": int(split.targets.sum()),
            "shortest": int(split.lengths.min()),
            "median": int(np.median(split.lengths)),
            "longest": int(split.lengths.max()),
        }
        | ({"classes": _balance(split)} if split.label_names else {})
        for name, split in splits.items()
    }
    facts["overlap"] = int(np.isin(splits["eval"].keys(), splits["train"].keys()).sum())
    if "test" in splits:
        chosen_on = np.concatenate([splits["train"].keys(), splits["eval"].keys()])
        facts["test"]["overlap"] = int(np.isin(splits["test"].keys(), chosen_on).sum())
        facts["test"]["digest"] = splits["test"].digest().hex()[:16]
    facts["digest"] = hashlib.sha256(splits["train"].digest() + splits["eval"].digest()).hexdigest()[:16]
    return facts


def _balance(split: tokens.Split) -> dict[str, int]:
    counts = np.bincount(split.labels, minlength=len(split.label_names))
    return dict(zip(split.label_names, counts.tolist(), strict=True))


def check(spec: Spec, files: ModelFiles, prepared: Prepared) -> None:
    summary = prepared.summary()
    if (names := list(spec.measures_of("answers"))) and "text" in summary["format"]:
        metric = f"sweep.metric {spec.sweep.metric}" if spec.sweep.metric in names else f"metrics.{names[0]}"
        raise InputError(f"{metric} needs prompts and answers, but the data is plain text.")
    check_length(files, max(summary[name]["longest"] for name in SPLITS if name in summary))


def check_length(files: ModelFiles, longest: int) -> None:
    if (limit := architectures.position_limit(files.config)) and longest > limit:
        raise InputError(f"An example has {longest:,} tokens, but the model takes {limit:,}. Lower data.max_length.")


def warnings_of(summary: dict[str, Any]) -> list[str]:
    lines = [describe(note) for note in summary["notes"]]
    if summary["overlap"]:
        lines.append(f"{summary['overlap']:,} eval examples share their prompt with a training example.")
    if shared := summary.get("test", {}).get("overlap"):
        lines.append(f"{shared:,} test examples share their prompt with a training or eval example.")
    return lines
