"""How an export is loaded and asked, as its card tells."""

from dataclasses import dataclass
from typing import Any

from sweeper.data.summary import ChatFacts
from sweeper.exporting.prompting import Head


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
