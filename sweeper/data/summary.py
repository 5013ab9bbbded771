"""Describes a folder of tokens: these are the contents of its `summary.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sweeper.data.notes import Note
from sweeper.protocol.keys import Keyed
from sweeper.spec.settings import SPLITS


@dataclass(frozen=True)
class SplitSummary(Keyed, keys="examples tokens target_tokens shortest median longest classes overlap digest"):
    """Gives the size of one split. The lengths are in tokens; that of a pair is of its longer side."""

    examples: int
    tokens: int
    target_tokens: int
    shortest: int
    median: int
    longest: int
    classes: dict[str, int] | None = None  # for a classifier: how many examples have each label
    overlap: int | None = None  # for the test set: how many examples have their prompt in another split
    digest: str | None = None  # for the test set

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_json().items() if value is not None}


@dataclass(frozen=True)
class ChatFacts(Keyed, keys="answer_lead messages systems_vary has_tools"):
    """Says how the conversations were put to the model."""

    answer_lead: str | None  # what an answer's own words come after, with reasoning or without
    messages: list[dict[str, Any]]  # a stand-in question, put as training put it
    systems_vary: bool  # whether the conversations have different system prompts
    has_tools: bool


@dataclass(frozen=True)
class HeadFacts(
    Keyed, keys="labels pad_id filler:filler_id encoder:is_encoder token_types:has_token_types label_spread"
):
    """Says what a classifier, a regression or a reward model needs to read the examples."""

    labels: list[str]  # only a classifier has any
    pad_id: int | None  # a special token that ends no text, if there is one
    filler_id: int  # what a batch is padded with: `pad_id`, or else any token that ends no text
    is_encoder: bool
    has_token_types: bool
    label_spread: list[float] | None = None  # for a regression: the training labels' mean and standard deviation


@dataclass(frozen=True)
class Summary:
    """Describes a study's tokens."""

    format: str  # such as `chat`, or `chat+text` where the rows differ
    encoder_decoder: bool
    rows: dict[str, int]  # how many were read from each split's own sources
    max_length: int
    head: HeadFacts | None
    stop_tokens: list[int]  # those that end an answer, beside EOS
    chat: ChatFacts | None
    trained_tokens: list[int]  # those whose embeddings an adapter trains
    adapter: str | None  # a digest of the adapter that the study goes on from
    notes: list[Note]
    splits: dict[str, SplitSummary]  # train, eval and perhaps test
    overlap: int  # how many eval examples have their prompt in a training example
    digest: str  # of the train and eval tokens

    @property
    def train(self) -> SplitSummary:
        return self.splits["train"]

    @property
    def eval(self) -> SplitSummary:
        return self.splits["eval"]

    @property
    def test(self) -> SplitSummary | None:
        return self.splits.get("test")

    def warnings(self) -> list[str]:
        """Returns all that the user should be told of the data."""
        return [note.describe() for note in self.notes] + self.overlap_warnings()

    def overlap_warnings(self) -> list[str]:
        lines = []
        if self.overlap:
            lines.append(f"{self.overlap:,} eval examples share their prompt with a training example.")
        if self.test and self.test.overlap:
            lines.append(f"{self.test.overlap:,} test examples share their prompt with a training or eval example.")
        return lines

    def to_json(self) -> dict[str, Any]:
        body = {
            "format": self.format,
            "encoder_decoder": self.encoder_decoder,
            "rows": self.rows,
            "max_length": self.max_length,
            "head": self.head.to_json() if self.head else None,
            "stop_tokens": self.stop_tokens,
            "chat": self.chat.to_json() if self.chat else None,
            "trained_tokens": self.trained_tokens,
            "adapter": self.adapter,
            "notes": [note.to_json() for note in self.notes],
            **{name: split.to_json() for name, split in self.splits.items()},
            "overlap": self.overlap,
            "digest": self.digest,
        }
        return {key: value for key, value in body.items() if value is not None}

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> "Summary":
        return cls(
            format=body["format"],
            encoder_decoder=body["encoder_decoder"],
            rows=body["rows"],
            max_length=body["max_length"],
            head=HeadFacts.from_json(body["head"]) if "head" in body else None,
            stop_tokens=body["stop_tokens"],
            chat=ChatFacts.from_json(body["chat"]) if "chat" in body else None,
            trained_tokens=body["trained_tokens"],
            adapter=body.get("adapter"),
            notes=[Note.from_json(note) for note in body["notes"]],
            splits={name: SplitSummary.from_json(body[name]) for name in SPLITS if name in body},
            overlap=body["overlap"],
            digest=body["digest"],
        )


@dataclass(frozen=True)
class LossSetSummary:
    """Describes the tokens of a set on which a `loss` metric is measured."""

    digest: str
    longest: int
    notes: list[Note]

    def to_json(self) -> dict[str, Any]:
        return {"digest": self.digest, "longest": self.longest, "notes": [note.to_json() for note in self.notes]}

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> "LossSetSummary":
        return cls(body["digest"], body["longest"], [Note.from_json(note) for note in body["notes"]])
