"""What a row says, before it is tokenised."""

from dataclasses import dataclass
from typing import Any

from sweeper.data.chat.conversations import Message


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


@dataclass(frozen=True)
class Labelled:
    text: str
    text_pair: str | None
    label: str


Example = Document | Pair | Conversation | Preference | Labelled
