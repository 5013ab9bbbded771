"""Tokenises rows that came after a study began, as it tokenised its own, and knows each example's row."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sweeper.data.chat import facts
from sweeper.data.notes import Note
from sweeper.data.prepare import check
from sweeper.data.prepared import Prepared, summarise
from sweeper.data.summary import Summary
from sweeper.data.tokens import heads, token_files
from sweeper.data.tokens.encoder import Batch
from sweeper.data.tokens.pools import Reader
from sweeper.data.tokens.token_files import Encoded
from sweeper.models.model_files import ModelFiles
from sweeper.spec.settings import Spec


class LaterRows(Reader):
    """Reads the spec's `data.eval` into a folder of tokens that has no other split. Call `read`, and then `save`."""

    batch_rows = 1  # so that each example is known to be of the row that was read last

    def __init__(
        self,
        spec: Spec,
        files: ModelFiles,
        into: Prepared,
        *,
        tokenizer: Path | None,
        labels: list[str],
        label_spread: list[float] | None = None,
    ) -> None:
        """`labels` and `label_spread` are those that the model was trained with, as in `HeadFacts`."""
        super().__init__(spec, files, tokenizer)
        self.files = files
        self.into = into
        self.label_names = labels
        self.label_spread = label_spread
        self.example_rows: list[int] = []  # for each example, the number of its row. A row may have several, or none
        self.token_keys: list[int] = []  # for each example
        self.places: dict[int, str] = {}  # by number, where each row that has an example stands in its file
        self.row_notes: list[Note] = []  # without those on the template, which the study has been told

    @property
    def row_count(self) -> int:
        return self.row_counts["eval"]

    def encode(self, batch: Batch) -> Iterator[Encoded]:
        for example in super().encode(batch):
            ((row, _),) = batch
            self.example_rows.append(self.row_count - 1)
            self.token_keys.append(token_files.key_of_tokens(example.ids))
            self.places[self.row_count - 1] = row.place
            yield example

    def read(self) -> None:
        self.into.path.mkdir(parents=True)
        self.write_pool("eval", self.into)
        self.row_notes = self.notes.listed()

    def rows_with(self, keys: np.ndarray) -> set[int]:
        """Returns the numbers of the rows that have one of these keys, for their prompt or for all their tokens.

        The second finds a row whose prompt an earlier release took to end elsewhere.
        """
        index = token_files.read_index(self.into.path / "eval")
        has_prompt = index["prompt"] > 0  # two different texts may well end in the same short piece
        has_key = np.isin(index["key"], keys) | (has_prompt & np.isin(np.array(self.token_keys, "<u8"), keys))
        return set(np.array(self.example_rows)[has_key].tolist())

    def save(self, rows: set[int], trained_tokens: list[int]) -> list[int]:
        """Completes the folder with these rows as its split, and returns the row of each of that split's examples."""
        examples = np.flatnonzero(np.isin(self.example_rows, list(rows)))
        self.write_split("eval", "eval", examples, self.into)
        split = self.into.split("eval")
        head = None
        if self.task.has_head:
            head = heads.settle_padding(self, [split])
        self.tokenizer.save_pretrained(self.into.tokenizer)
        token_facts = facts.gather(self.completion_encoder.chats, self.files)
        summary = Summary(
            format="+".join(sorted(self.parser.formats_seen)),
            encoder_decoder=self.files.encoder_decoder,
            rows=self.row_counts,
            max_length=self.encoder.limits.max_length,
            head=head,
            stop_tokens=token_facts.stop_tokens,
            chat=token_facts.chat,
            trained_tokens=trained_tokens,
            adapter=None,
            notes=[],
            splits={"eval": summarise(split)},
            overlap=0,
            digest=split.digest().hex()[:16],
        )
        self.into.save_summary(summary.to_json())
        check(self.spec, self.files, self.into)
        return [self.example_rows[example] for example in examples]
