"""Reads a spec's sources into pools of tokens, of which the splits are then chosen."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.data import questions
from sweeper.data.chat import templates
from sweeper.data.notes import Notes, describe
from sweeper.data.prepared import Prepared
from sweeper.data.readers import sources
from sweeper.data.rows.examples import Example
from sweeper.data.rows.formats import RowParser
from sweeper.data.rows.row import Row
from sweeper.data.tokens import lengths, token_files
from sweeper.data.tokens.encoder import DROPPED, Encoder
from sweeper.data.tokens.pair_encoder import encode_pairs
from sweeper.data.tokens.text_encoder import TextEncoder
from sweeper.errors import InputError
from sweeper.models import architectures, model_files
from sweeper.models.model_files import ModelFiles
from sweeper.spec.settings import HubSource, Spec

_BATCH_ROWS, _BATCH_CHARACTERS = 512, 500_000


class Reader:
    def __init__(self, spec: Spec, files: ModelFiles, tokenizer: Path | None = None) -> None:
        self.spec, self.notes, self.rows = spec, Notes(), dict[str, int]()
        model, self.data = spec.built_in()
        self.task = task = spec.train.task
        self.tokenizer = model_files.load_tokenizer(model, files, tokenizer, generates=not task.has_head)
        self.parser = RowParser(self.data, self.notes, task)
        limits = lengths.Limits.of(self.data, task.rows, files.config, self.tokenizer)
        self.encoder = Encoder(self.tokenizer, model, self.data, limits, files.encoder_decoder, self.notes)
        self.spools: dict[str, questions.Spool] = {}
        self.is_encoder = task.has_head and architectures.is_encoder(files.config)
        can_chat = self.tokenizer.chat_template and not (files.encoder_decoder or self.is_encoder)
        if self.data.format == "auto" and can_chat:
            self.parser.is_in_template = templates.written_in(self.tokenizer)
        is_whole = self.is_encoder or task.rows == "labels"
        limit = (architectures.encoder_positions if self.is_encoder else architectures.position_limit)(files.config)
        self.texts = TextEncoder(self.encoder, limit, self.is_encoder) if is_whole else None
        self.label_names: list[str] = []

    def encode(self, batch: list[tuple[Row, Example]]) -> Iterator[token_files.Encoded]:
        single = self.texts or self.encoder
        if self.task.rows == "pairs":
            return encode_pairs(self.encoder, single.encode_each, batch, self.task.has_head)
        return single.encode(batch)

    def labels(self, pool: str, rows: np.ndarray, into: Prepared) -> np.ndarray | None:
        return token_files.read_extras(into.path / pool)[rows] if self.task.rows == "labels" else None

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *exception: object) -> None:
        for spool in self.spools.values():
            spool.file.close()

    def write_pool(self, name: str, into: Prepared) -> np.ndarray:
        """Returns the numbers of its examples."""
        self.notes.source, self.rows[name] = name, 0
        examples = self._encoded(name)
        if name != "train" or self.data.shares:
            self.spools[name] = questions.Spool(into.path)
            examples = self.spools[name].passing(examples)
        token_files.write_pool(into.path / name, examples, self.spec.seed)
        if dropped := self.notes.find(DROPPED):
            lengths.refuse_large_loss(self.data, self.encoder.limits, self.encoder.passed, dropped, self.rows[name])
        if not (count := len(token_files.read_index(into.path / name))):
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
        token_files.write_split(into.path, name, pool, rows, **facts)
        if name != "train":
            markers = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
            self.spools[pool].write(into.questions_file(name), rows, self.spec.seed, filter(str.strip, markers))

    def _encoded(self, name: str) -> Iterator[token_files.Encoded]:
        held_out = sources.held_out_files(self.data, name)
        for source in self.data.sources(name):
            before = self.rows[name]
            recognises = self.parser.recognises
            for rows in sources.read_source(source, name, recognises, self.data.encoding, self.notes.warn, held_out):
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


def head_facts(reader: Reader, splits: list[token_files.Split]) -> dict[str, Any]:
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
