"""What a chat template has a place for and how it ends a turn, learnt by rendering small conversations."""

import itertools
import json
import re
from os.path import commonprefix
from typing import Any

from sweeper.data.chat import templates
from sweeper.data.chat.conversations import Message
from sweeper.data.chat.templates import Unrenderable

THINK = ("<think>\n", "\n</think>\n\n")
_OTHER_BLOCKS = [("<|channel>thought\n", "\n<channel|>"), ("[THINK]", "[/THINK]")]
_THINK_TAG = re.compile(r"</?([\w:]*(?:think|thought|reasoning)\w*)>")


def mark(name: object) -> str:
    """Text that no template prints by itself, and that escaping and trimming leave alone."""
    return f"7319_{name}_7319"


def stand_in_call(name: object) -> dict[str, Any]:
    return {"type": "function", "function": {"name": mark(name), "arguments": {"key": mark(f"{name}_value")}}}


_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "key"}}, "required": ["key"]}
STAND_IN_TOOLS = [{"type": "function", "function": {"name": mark("tool"), "description": "", "parameters": _SCHEMA}}]
_USER = {"role": "user", "content": mark("user")}
_ANSWER = {"role": "assistant", "content": mark("answer")}
_CALL = {"role": "assistant", "content": None, "tool_calls": [stand_in_call("call")]}
_RESULT = {"role": "tool", "content": mark("result"), "name": mark("call")}


class Dialect:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.source = templates.source_of(tokenizer)
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        self.token = re.compile("|".join(map(re.escape, sorted(added | {tokenizer.eos_token}, key=len, reverse=True))))
        self.blanks: list[str | None] = []  # what may stand for no content beside a call
        self.arguments_as_text = self.needs_ids = self.takes_parts = False
        if mark("answer") not in self.tried([_USER, _ANSWER]):
            self.takes_parts = True
            self.takes_parts = mark("answer") in self.tried([_USER, _ANSWER])
        self.keeps_calls = self._find_call_form()
        called = _CALL if self.keeps_calls else _ANSWER
        self.keeps_results = mark("result") in self.tried([_USER, called, _RESULT], STAND_IN_TOOLS, prompt=True)
        self.keeps_tools = mark("tool") in self.tried([_USER], STAND_IN_TOOLS, prompt=True)
        self.keeps_names = mark("name") in self.tried([_USER | {"name": mark("name")}], prompt=True)
        self._find_reasoning_form()
        self._find_stops()

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        return templates.render(self.tokenizer, self.spoken(messages), tools, prompt)

    def tried(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt)
        except Unrenderable:
            return ""

    def spoken(self, messages: list[Message]) -> list[Message]:
        """The same messages, in the types that this template takes."""
        spoken, numbers, waiting = [], itertools.count(1), list[str]()
        for given in messages:
            message = {name: value for name, value in given.items() if name != "untrained"}
            if calls := message.get("tool_calls"):
                if self.needs_ids:  # Mistral's are nine letters and digits
                    calls = [{"id": f"call{next(numbers):05}"} | call for call in calls]
                    waiting = [call["id"] for call in calls]
                message["tool_calls"] = list(map(_with_text_arguments, calls)) if self.arguments_as_text else calls
                if not message["content"] and message["content"] not in self.blanks:
                    message["content"] = next(iter(self.blanks), "")
            elif message["role"] == "tool" and waiting:
                message.setdefault("tool_call_id", waiting.pop(0))
            if reasoning := message.get("reasoning_content"):
                message |= {"thinking": reasoning, "reasoning": reasoning}
            if self.takes_parts:
                message["content"] = [{"type": "text", "text": message["content"] or ""}]
            spoken.append(message)
        return spoken

    def _find_call_form(self) -> bool:
        as_python = str(stand_in_call("call")["function"]["arguments"])
        for self.needs_ids, self.arguments_as_text in itertools.product((False, True), repeat=2):
            shown = {}
            for blank in ("", None):
                self.blanks = [blank]
                shown[blank] = self.tried([_USER, _CALL], STAND_IN_TOOLS).rpartition(mark("user"))[2]
            self.blanks = [
                blank
                for blank, text in shown.items()
                if mark("call_value") in text and "None" not in text and as_python not in text
            ]
            if len({shown[blank].rpartition(mark("call_value"))[2] for blank in self.blanks}) > 1:
                self.blanks = [""]  # without content, this one leaves the turn unclosed
            if self.blanks:
                return True
        self.needs_ids = self.arguments_as_text = False
        return False

    def _find_reasoning_form(self) -> None:
        tag = _THINK_TAG.search(self.source)
        own = (f"<{tag[1]}>\n", f"\n</{tag[1]}>\n\n") if tag else None
        self.block = own or next((block for block in _OTHER_BLOCKS if block[1].strip() in self.source), THINK)
        self.opener, self.closer = (text.strip() for text in self.block)
        by_field = self.tried([_USER, _ANSWER | {"reasoning_content": mark("why")}]).partition(mark("why"))[2]
        inline = self.tried([_USER, _ANSWER | {"content": mark("why").join(THINK) + mark("answer")}])
        misreads_inline = "</think>" not in by_field or inline.rpartition(mark("user"))[2].count("</think>") > 1
        self.wants_reasoning_field = self.block != THINK or bool(by_field and misreads_inline)
        self.has_reasoning = bool(by_field) or self.closer in self.source or self.opener in self.source
        # What an answer's own words come after, with reasoning or without.
        prompt, plain = self.tried([_USER], prompt=True), self.tried([_USER, _ANSWER])
        lead = plain.partition(mark("answer"))[0][len(prompt) :] if plain.startswith(prompt) else ""
        if by_field:
            lead = commonprefix([lead[::-1], by_field.partition(mark("answer"))[0][::-1]])[::-1]  # noqa: RUF071
        self.answer_lead = self.closer if self.closer in lead else lead.strip() or self.closer

    def _find_stops(self) -> None:
        """`ending` and `call_ending` are put after a turn that the template leaves without its stop token."""
        last = self.render([_USER, _ANSWER]).rpartition(mark("answer"))[2]
        between = self.tried([_USER, _ANSWER, _USER], prompt=True).rpartition(mark("answer"))[2]
        call = self.tried([_USER, _CALL], STAND_IN_TOOLS) if self.keeps_calls else ""
        if found := self.token.search(last):
            # Some end a turn with two tokens. One that comes only at the end of the text is not of the turn.
            while found[0] != self.tokenizer.eos_token and (following := self.token.match(last, found.end())):
                if not between.startswith(last[: following.end()]) or last[following.end() :].strip():
                    break
                found = following
            self.stop = self.ending = found[0]
            self.call_stop = self.call_ending = self._call_stop(call.removesuffix(last[found.end() :])) or self.stop
        else:  # the next role's marker may be all that ends a turn
            self.ending = ("" if last.strip() else self._first_marker(between)) or self.tokenizer.eos_token
            answered = self.tried([_USER, _CALL, _RESULT], STAND_IN_TOOLS, prompt=True)
            follows = call and answered.startswith(call.rstrip()) and self.ending != self.tokenizer.eos_token
            self.call_ending = (follows and self._first_marker(answered[len(call.rstrip()) :])) or self.ending
            self.stop, self.call_stop = self.ending.strip(), self.call_ending.strip()
        self.closes_in_text = not found and bool(last.strip())
        self.stops = tuple(dict.fromkeys([self.stop, self.call_stop, self.tokenizer.eos_token]))
        self.any_stop = re.compile("|".join(map(re.escape, sorted(self.stops, key=len, reverse=True))))

    def _first_marker(self, text: str) -> str:
        found = self.token.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found else ""

    def _call_stop(self, call: str) -> str | None:
        """The token that a turn of calls ends with, unless it only closes each call."""
        *_, found = None, *self.token.finditer(call.rpartition(mark("call_value"))[2])
        twice = self.tried([_USER, _CALL | {"tool_calls": [stand_in_call(1), stand_in_call(2)]}], STAND_IN_TOOLS)
        between = twice.partition(mark("1_value"))[2].rpartition(mark("2_value"))[0]
        return found[0] if found and call.rstrip().endswith(found[0]) and found[0] not in between else None


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
