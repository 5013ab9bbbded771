"""Reads a spec's sources into pools of tokens. A pool holds all of a source's examples, and a split is some of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from sweeper.data import questions
from sweeper.data.chat import templates
from sweeper.data.labels import stored
from sweeper.data.labels.classes import Classes
from sweeper.data.notes import Notes
from sweeper.data.prepared import Prepared
from sweeper.data.readers import sources
from sweeper.data.rows.examples import Label
from sweeper.data.rows.formats import RowParser
from sweeper.data.rows.row import Row
from sweeper.data.tokens import lengths, token_files
from sweeper.data.tokens.completion_encoder import CompletionEncoder
from sweeper.data.tokens.encoder import DROPPED, Batch, Encoder
from sweeper.data.tokens.pair_encoder import encode_pairs
from sweeper.data.tokens.prompt_encoder import encode_prompts
from sweeper.data.tokens.text_encoder import TextEncoder, settle_limit
from sweeper.data.tokens.token_files import Encoded
from sweeper.errors import InputError
from sweeper.models import architectures, model_files
from sweeper.models.model_files import ModelFiles
from sweeper.spec.objectives import MULTILABEL
from sweeper.spec.settings import Spec

_BATCH_CHARACTERS = 500_000


class Reader:
    """Takes a spec's rows through its parser and its encoder, and writes pools and splits. Use it in a `with`."""

    batch_rows = 512  # are tokenised at once

    def __init__(self, spec: Spec, files: ModelFiles, tokenizer: Path | None = None) -> None:
        """Loads the model's tokenizer, or the one in the folder `tokenizer` if there is one."""
        self.spec = spec
        model, self.data = spec.built_in()
        self.task = spec.train.task
        self.notes = Notes()
        self.row_counts: dict[str, int] = {}  # by pool
        self.label_names: list[str] = []  # a classifier's, once the training split is chosen
        self.label_spread: list[float] | None = None  # a regression's, as in `HeadFacts`
        self.classes = Classes(self.task, self.notes, trusts_names=self.data.format == "classification")
        self._spools: dict[str, questions.Spool] = {}

        self.tokenizer = model_files.load_tokenizer(model, files, tokenizer, generates=not self.task.has_head)
        self.is_encoder = self.task.has_head and architectures.is_encoder(files.config)
        is_in_template = None
        takes_chats = not (files.encoder_decoder or self.is_encoder)
        if self.data.format == "auto" and takes_chats and self.tokenizer.chat_template:
            is_in_template = templates.written_in(self.tokenizer)
        self.parser = RowParser(self.data, self.notes, self.task, is_in_template, takes_chats)

        limits = lengths.Limits.of(self.data, self.task.rows, files.config, self.tokenizer)
        if self.is_encoder:
            limits = settle_limit(limits, architectures.encoder_positions(files.config), self.tokenizer)
        elif self.task.rows == "labels":
            limits = settle_limit(limits, architectures.position_limit(files.config), self.tokenizer)
        self.encoder = Encoder(self.tokenizer, model, self.data, limits, self.notes)
        self.completion_encoder = CompletionEncoder(self.encoder, files.encoder_decoder)
        self.text_encoder: TextEncoder | None = None  # takes the other's place where a head scores texts whole
        if self.is_encoder or self.task.rows == "labels":
            self.text_encoder = TextEncoder(self.encoder, self.is_encoder, self.classes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for spool in self._spools.values():
            spool.close()

    def encode(self, batch: Batch) -> Iterator[Encoded]:
        answers = self.text_encoder or self.completion_encoder
        if self.task.rows == "pairs":
            return encode_pairs(self.encoder, answers.encode_by_row, batch, self.task.has_head)
        if self.task.rows == "prompts":
            return encode_prompts(answers.encode_by_row, batch)
        return answers.encode(batch)

    def labels(self, pool: str, rows: np.ndarray, into: Prepared) -> list[Label]:
        """Returns these examples' labels, if the objective has any."""
        if self.task.rows != "labels":
            return []
        return [self.classes.labels[number] for number in token_files.read_extras(into.path / pool)[rows].tolist()]

    def write_pool(self, name: str, into: Prepared) -> np.ndarray:
        """Tokenises all the sources of one split, and returns the numbers of their examples."""
        self.notes.source = name
        self.row_counts[name] = 0
        examples = self._encode_sources(name)
        if name != "train" or self.data.shares:  # some of them may be asked
            self._spools[name] = questions.Spool(into.path)
            examples = self._spools[name].record(examples)
        if self.task.rows == "prompts":
            examples = questions.keep_asked(examples, into.path / name, self._special_tokens())
        token_files.write_pool(into.path / name, examples, self.spec.seed)
        dropped = self.notes.find(DROPPED)
        if dropped:
            lengths.refuse_large_loss(self.data, self.task.rows, self.encoder.exceeded, dropped, self.row_counts[name])
        count = len(token_files.read_index(into.path / name))
        if not count:
            raise self._nothing_left(name)
        return np.arange(count)

    def _nothing_left(self, name: str) -> InputError:
        reasons = "".join(f"\n  {note.describe()}" for note in self.notes.listed() if note.source == name)
        shown = ", ".join(map(sources.name_of, self.data.sources(name)))
        return InputError(f"Nothing is left of data.{name} ({shown}).{reasons or ' It has no rows.'}")

    def write_split(self, name: str, pool: str, rows: np.ndarray, into: Prepared) -> None:
        """Writes the split that these rows of a pool make and, unless it is `train`, its questions."""
        labels = None
        if self.task.rows == "labels":
            is_sampled = bool(self.data.max_train_examples) and self.task is not MULTILABEL
            self.classes.refuse_unseen(name, self.labels(pool, rows, into), self.label_names, is_sampled)
            labels = stored.describe(self.label_names, self.classes.labels)
        token_files.write_split(into.path, name, pool, rows, has_pairs=self.task.rows == "pairs", labels=labels)
        if name != "train":
            self._spools[pool].write_questions(into.questions_file(name), rows, self.spec.seed, self._special_tokens())

    def _special_tokens(self) -> tuple[str, ...]:
        added = self.tokenizer.added_tokens_decoder.values()
        return tuple(token.content for token in added if token.special and token.content.strip())

    def _encode_sources(self, name: str) -> Iterator[Encoded]:
        held_out = sources.held_out_files(self.data, name)
        for source in self.data.sources(name):
            count_before = self.row_counts[name]
            files = sources.read_source(
                source, name, self.parser.header_test, self.data.encoding, warn=self.notes.warn, held_out=held_out
            )
            for rows in files:
                for batch in self._batches(self._counted(rows, name)):
                    yield from self.encode(batch)
            if self.row_counts[name] == count_before and len(self.data.sources(name)) > 1:
                self.notes.warn(f"data.{name}: {sources.name_of(source)} has no rows.")

    def _counted(self, rows: Iterator[Row], name: str) -> Iterator[Row]:
        for row in rows:
            self.row_counts[name] += 1
            yield row

    def _batches(self, rows: Iterator[Row]) -> Iterator[Batch]:
        """Yields one file's examples in batches: the tokenizer is faster on many texts, but memory is bounded."""
        batch: Batch = []
        characters = 0
        for row, example in self.parser.examples(rows):
            batch.append((row, example))
            characters += sum(len(str(value)) for value in vars(example).values())
            if len(batch) == self.batch_rows or characters > _BATCH_CHARACTERS:
                yield batch
                batch = []
                characters = 0
        yield batch
