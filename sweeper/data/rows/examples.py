"""Defines the kinds of example: what a row says, before it is tokenised."""

from dataclasses import dataclass
from typing import Any

from sweeper.data.chat.contents import Message


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Preference:
    chosen: Pair | Conversation
    rejected: Pair | Conversation


Label = str | tuple[str, ...] | float  # under `classification`, `multilabel` and `regression`


@dataclass(frozen=True)
class Labelled:
    text: str
    text_pair: str | None
    label: Label


def label_text(label: Label) -> str:
    if isinstance(label, tuple):
        return ", ".join(sorted(label))
    return label if isinstance(label, str) else f"{label:.15g}"


@dataclass(frozen=True)
class Prompt:
    """What a model is asked under `grpo`."""

    exchange: Pair | Conversation  # ends with the reference, or else with a stand-in that is never stored
    has_reference: bool
    given: str | list[Message]  # the prompt as a reward function gets it


Example = Document | Pair | Conversation | Preference | Labelled | Prompt


@dataclass(frozen=True)
class Dropped:
    """Stands for a row that makes no example."""

    why: str  # follows a number in a note, as in `rows were dropped: they have no label`
