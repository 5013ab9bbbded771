"""How an export is loaded and asked, as its card tells."""

from dataclasses import dataclass, replace
from typing import Any

from sweeper.data.chat.facts import QUESTION
from sweeper.data.rows.examples import Pair
from sweeper.data.rows.formats import RowParser
from sweeper.data.rows.row import Row
from sweeper.data.summary import ChatFacts
from sweeper.exporting.prompting import Head
from sweeper.spec.settings import Data

_SYSTEM_STAND_IN = "The system prompt of the training rows"


@dataclass(frozen=True, kw_only=True)
class Usage:
    folder: str  # as the card's code calls it
    is_adapter: bool
    config: dict[str, Any]  # the base model's, if it is at hand
    encoder_decoder: bool
    head: Head | None  # of a model that scores texts
    row_format: str
    chat: ChatFacts | None  # of a model that was trained on conversations
    has_new_template: bool  # its chat template is not the base model's
    opening: str | None  # text to put first, where the tokenizer's own special tokens are not those of training
    stop_tokens: list[int]
    max_new_tokens: int

    def bare_prompt(self, data: Data) -> str:
        """Returns the prompt that training would make of `QUESTION`, where the rows are no chats."""
        row = {"prompt": QUESTION, "completion": ""}
        if "alpaca" in self.row_format:
            row = {"instruction": QUESTION, "output": ""}
        parser = RowParser(Data(train="unused", system=data.system))
        ((_, pair),) = parser.examples([Row("", row)])
        assert isinstance(pair, Pair)
        return pair.prompt

    def without_row_text(self, given_system: str | None) -> "Usage":
        """Returns what may be uploaded. A system prompt from the rows, not the spec, gives way to a stand-in."""
        if self.chat is None:
            return self
        messages = _without_row_text(self.chat.messages, given_system or "")
        return replace(self, chat=replace(self.chat, messages=messages))


def _without_row_text(value: Any, given_system: str) -> Any:
    """Replaces the system prompt in some messages.

    A template without a system role has that prompt before the question, and some take their text in parts.
    """
    if isinstance(value, list):
        return [_without_row_text(item, given_system) for item in value]
    if isinstance(value, dict):
        texts = {name: _without_row_text(value[name], given_system) for name in ("content", "text") if name in value}
        return value | texts
    system = (value or "").removesuffix(QUESTION).strip()
    if system in ("", given_system.strip()):
        return value
    return value.replace(system, _SYSTEM_STAND_IN, 1)
