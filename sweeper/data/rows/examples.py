"""Defines the kinds of example: what a row says, before it is tokenised."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sweeper.data.chat.contents import Message


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True, kw_only=True)
class Outline:
    """Holds a plain prompt in its parts. A long one loses its `earlier` exchanges, and then the start of its `body`."""

    system: str = ""
    earlier: tuple[str, ...] = ()  # oldest first
    lead: str = ""  # the frame before the body
    body: str
    tail: str = ""  # and after it

    @property
    def text(self) -> str:
        return "".join([self.system, *self.earlier, self.lead, self.body, self.tail])

    def with_answer(self, answer: str) -> "Pair":
        return Pair(self.text, answer, outline=self)


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str
    other_answers: tuple[str, ...] = ()  # as right as the completion, and not trained on
    outline: Outline | None = field(default=None, compare=False, repr=False)  # of the prompt


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    other_answers: tuple[str, ...] = ()  # as right as the last turn, and not trained on
    instruction: str = field(default="", compare=False)  # begins the last user's turn, and stays if that is cut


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
    hints: Callable[[], list[str]] = field(default=list, compare=False)  # is called for the first such row only
