"""Finds the types in which a chat template takes its messages, and converts messages to them."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sweeper.data.chat import templates
from sweeper.data.chat.contents import Message
from sweeper.data.chat.stand_ins import ANSWER, CALL, TOOLS, USER, mark
from sweeper.data.chat.templates import Unrenderable


@dataclass(frozen=True)
class Template:
    """Renders messages with a tokenizer's chat template, in the types that it takes."""

    tokenizer: Any
    takes_parts: bool = False  # content is a list of parts, and not a string
    needs_call_ids: bool = False
    takes_arguments_as_text: bool = False
    blank_contents: tuple[str | None, ...] = ()  # what may stand for no content beside a call

    @property
    def keeps_calls(self) -> bool:
        """Returns whether there is any form in which the template prints a tool call."""
        return bool(self.blank_contents)

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """Returns the conversation as text. With `prompt`, it ends by asking for an answer."""
        return templates.render(self.tokenizer, self.convert(messages), tools, prompt)

    def try_render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """Returns what the template prints of the conversation, which is nothing if it rejects it."""
        try:
            return self.render(messages, tools, prompt)
        except Unrenderable:
            return ""

    def prompt_with(self, values: dict[str, Any]) -> str:
        """Returns the prompt for a stand-in question under these values of the template's variables, or nothing."""
        try:
            return templates.render(self.tokenizer, self.convert([USER]), prompt=True, values=values)
        except Unrenderable:
            return ""

    def convert(self, messages: list[Message]) -> list[Message]:
        """Returns copies of the messages, in the types that this template takes."""
        converted = [{name: value for name, value in message.items() if name != "untrained"} for message in messages]
        if self.needs_call_ids:
            _add_call_ids(converted)
        for message in converted:
            self._convert_in_place(message)
        return converted

    def _convert_in_place(self, message: Message) -> None:
        if message.get("tool_calls"):
            if self.takes_arguments_as_text:
                message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
            if not message["content"] and message["content"] not in self.blank_contents:
                message["content"] = next(iter(self.blank_contents), "")
        if message.get("reasoning_content"):  # templates know it by three names
            message["thinking"] = message["reasoning_content"]
            message["reasoning"] = message["reasoning_content"]
        if self.takes_parts:
            message["content"] = [{"type": "text", "text": message["content"] or ""}]


def find_form(tokenizer: Any) -> Template:
    """Returns the tokenizer's template, with the plainest types in which it prints an answer and a tool call."""
    template = Template(tokenizer)
    in_parts = Template(tokenizer, takes_parts=True)
    if not _prints_answer(template) and _prints_answer(in_parts):
        template = in_parts
    for needs_ids, as_text in itertools.product((False, True), repeat=2):
        candidate = replace(template, needs_call_ids=needs_ids, takes_arguments_as_text=as_text)
        blank_contents = _blank_contents(candidate)
        if blank_contents:
            return replace(candidate, blank_contents=blank_contents)
    return template


def _prints_answer(template: Template) -> bool:
    return mark("answer") in template.try_render([USER, ANSWER])


def _blank_contents(template: Template) -> tuple[str | None, ...]:
    """Returns those of "" and None beside which the template prints a call properly."""
    arguments_as_python = str(CALL["tool_calls"][0]["function"]["arguments"])
    endings = {}
    for blank in ("", None):
        text = replace(template, blank_contents=(blank,)).try_render([USER, CALL], TOOLS)
        turn = text.rpartition(mark("user"))[2]
        if mark("call_value") in turn and "None" not in turn and arguments_as_python not in turn:
            endings[blank] = turn.rpartition(mark("call_value"))[2]
    if len(set(endings.values())) > 1:  # without content, this one leaves the turn unclosed
        return ("",)
    return tuple(endings)


def _add_call_ids(messages: list[Message]) -> None:
    """Gives an id to each call that has none, and to the results that follow it, in order."""
    numbers = itertools.count(1)
    waiting: list[str] = []
    for message in messages:
        if message.get("tool_calls"):
            message["tool_calls"] = [_with_id(call, numbers) for call in message["tool_calls"]]
            waiting = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))


def _with_id(call: dict[str, Any], numbers: Iterator[int]) -> dict[str, Any]:
    return {"id": f"call{next(numbers):05}"} | call  # Mistral's are nine letters and digits


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
