"""Learns what a chat template has a place for and how it ends a turn, by rendering small conversations."""

from typing import Any

from sweeper.data.chat import templates
from sweeper.data.chat.contents import Message
from sweeper.data.chat.message_form import find_form
from sweeper.data.chat.reasoning import find_reasoning_form
from sweeper.data.chat.stand_ins import ANSWER, CALL, RESULT, TOOLS, USER, mark
from sweeper.data.chat.turn_ends import any_of, find_turn_ends


class Dialect:
    """Holds all that is known of one tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.source = templates.source_of(tokenizer)
        self.template = find_form(tokenizer)

        # What the template prints, of the things that a conversation may hold.
        self.keeps_calls = self.template.keeps_calls
        caller = CALL if self.keeps_calls else ANSWER
        self.keeps_results = self._prompt_shows("result", [USER, caller, RESULT], TOOLS)
        self.keeps_tools = self._prompt_shows("tool", [USER], TOOLS)
        self.keeps_names = self._prompt_shows("name", [USER | {"name": mark("name")}])

        self.reasoning = find_reasoning_form(self.template, self.source)
        self.ends = find_turn_ends(self.template)
        self.stops = tuple(dict.fromkeys([self.ends.stop, self.ends.call_stop, tokenizer.eos_token]))
        self.any_stop = any_of(self.stops)

    @property
    def answer_lead(self) -> str:
        """Returns the text that an answer's own words come after, with reasoning or without."""
        return self.reasoning.answer_lead

    def convert(self, messages: list[Message]) -> list[Message]:
        """Returns the messages in the types that this template takes."""
        return self.template.convert(messages)

    def _prompt_shows(self, name: str, messages: list[Message], tools: list[Any] | None = None) -> bool:
        return mark(name) in self.template.try_render(messages, tools, prompt=True)
