"""Conversations as people publish them, to one list of messages in the form that chat templates take.

A message has `role` and `content`, and may have `reasoning_content`, `tool_calls`, `name`, `tool_call_id` and
`untrained`. Only one with calls has a `content` of None.
"""

import ast
import json
from collections.abc import Callable
from typing import Any

from sweeper.data.chat.tools import by_key, first_of, read_calls, typed
from sweeper.data.readers.json_files import parse_json
from sweeper.data.rows.row import SPEAKER_KEYS, Missing, Row, as_switch, as_text, column_key, is_blank
from sweeper.errors import suggest

Message = dict[str, Any]

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant",
    "ai": "assistant", "bing": "assistant", "bard": "assistant",
    "function_call": "call", "tool_call": "call",
    "tool": "tool", "function": "tool", "observation": "tool", "function_response": "tool", "ipython": "tool",
    "tool_response": "tool", "tool_result": "tool", "function_call_output": "tool",
}  # fmt: skip
# Keys are as `by_key` gives them.
_CONTENT = ("content", "value", "text", "parts", "output", "refusal")
_REASONING = ("reasoningcontent", "thinking", "reasoning", "thought", "reasoningtext")
_CALLS = ("toolcalls", "functioncall", "toolcall", "tooluse")
_RESULTS = ("toolresult", "functionresponse")
_IDS = ("toolcallid", "callid", "tooluseid")
_TRAINS = ("weight", "train", "training", "trainable", "loss", "lossweight", "lossmask", "steplossmask")


def as_list(value: Any, row: Row, field: str) -> list[Any]:
    """A list, also when a table's cell holds it as JSON or as Python wrote it."""
    if isinstance(value, str) and value.strip():
        for parse in (parse_json, ast.literal_eval):
            try:
                value = parse(value.strip())
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if is_blank(value):
        return []
    if not isinstance(value, list):
        raise row.error(f"{field} must be a list, not {str(value)[:40]!r}.")
    return value


def read_conversation(value: Any, row: Row, field: str, unread: Callable[[str], None]) -> list[Message]:
    """`unread` is told of each key that means nothing here."""
    messages: list[Message] = []
    for index, given in enumerate(as_list(value, row, field)):
        turn = given if isinstance(given, dict) else {"role": ("user", "assistant")[index % 2], "content": given}
        for message in _Turn(row, f"{field}[{index}]", unread).read(turn):
            last = messages[-1] if messages else {}
            only_calls = message.keys() == {"role", "content", "tool_calls"} and not message["content"]
            if only_calls and last.get("role") == "assistant" and "untrained" not in last:
                last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]  # one turn, listed as two
            else:
                messages.append(message)
    return messages


def read_system(value: Any, row: Row, field: str, unread: Callable[[str], None]) -> str:
    """Text, or the parts that Gemini, Bedrock and Anthropic rows hold it in."""
    turn = value if isinstance(value, dict) else {"content": value or ""}
    return str(_Turn(row, field, unread).read(turn | {"role": "system"})[0]["content"])


class _Turn:
    """One entry of a conversation. It may make several messages: some vendors put results inside a user's turn."""

    def __init__(self, row: Row, field: str, unread: Callable[[str], None]) -> None:
        self.row = row
        self.field = field
        self.unread = unread
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []

    def read(self, turn: dict[str, Any]) -> list[Message]:
        keys = by_key(turn)
        role, holder = self.role_of(keys), next((name for name in _CONTENT if not is_blank(keys.get(name))), "content")
        used = {*SPEAKER_KEYS, *_IDS, "name", "type", holder}
        if role == "call":
            role = "assistant"
            self.add_call_turn(keys.get(holder, turn))
            used |= {"arguments", "id"}
        elif role == "tool":
            self.texts.append(self.result_text(keys.get(holder, "")))
        else:
            self.add_parts(keys.get(holder, []))
        if role == "assistant":
            used |= self.add_beside(keys)
        if not (self.calls or self.thoughts or by_key(dict.fromkeys(turn, True)).keys() & set(_CONTENT)):
            raise self.row.error(f"{self.field} has no content.")
        if (self.calls or self.thoughts) and role != "assistant":
            raise self.row.error(f"{self.field} is a {role} turn, but holds reasoning or a tool call.")
        trained = self.is_trained(keys, role, used)
        for name in turn:
            if any(key not in used and not is_blank(value) for key, value in by_key({name: turn[name]}).items()):
                self.unread(str(name))
        silent = self.calls and not self.texts and holder not in keys
        message = {
            "role": role,
            "content": None if silent else "".join(self.texts),
            "reasoning_content": "\n\n".join(self.thoughts),
            "tool_calls": self.calls,
            "name": None if "arguments" in used else as_text(keys.get("name")),
            "tool_call_id": as_text(first_of(keys, *_IDS)) if role == "tool" else None,
            "untrained": not trained,
        }
        is_written = any(isinstance(keys.get(name), str) for name in _CONTENT)
        if role == "user" and not (message["content"] or is_written):
            message["content"] = Missing()
        message = {name: value for name, value in message.items() if value or name == "content"}
        return self.results + ([message] if message["content"] or self.calls or not self.results else [])

    def role_of(self, keys: dict[str, Any]) -> str:
        speaker = next(filter(None, map(keys.get, SPEAKER_KEYS)), None)
        if speaker is None and column_key(str(keys.get("type"))) in _ROLES:  # as in OpenAI's Responses, and LangChain
            speaker = keys["type"]
        if speaker is None:
            raise self.row.error(f"{self.field} has no role. Each turn needs role and content, or from and value.")
        if (role := _ROLES.get(column_key(str(speaker)))) is None:
            raise self.row.error(f"{self.field} has the unknown role {speaker!r}. {suggest(str(speaker), _ROLES)}")
        return role

    def add_call_turn(self, value: Any) -> None:
        if isinstance(value, str):
            thought, end, value = value.rpartition("</think>")
            self.texts += [f"{thought}{end}"] * bool(end)
            value = value.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
        self.calls += read_calls(value, self.row, self.field)

    def add_beside(self, keys: dict[str, Any]) -> set[str]:
        """Reasoning and calls that stand beside the content. Returns the keys that were read."""
        calls = [name for name in _CALLS if not is_blank(keys.get(name))]
        for name in calls:
            listed = as_list(keys[name], self.row, f"{self.field}.tool_calls") if name == "toolcalls" else keys[name]
            self.calls += read_calls(listed, self.row, self.field)
        texts = {name: text for name in _REASONING if isinstance(text := keys.get(name), str) and text.strip()}
        self.thoughts += [text for text in list(texts.values())[:1] if text not in self.thoughts]
        return {*calls, *(name for name, text in texts.items() if text in self.thoughts)}

    def is_trained(self, keys: dict[str, Any], role: str, used: set[str]) -> bool:
        trained = True
        for name in keys.keys() & {*_TRAINS, "masked"}:
            flag = as_switch(keys[name])
            if flag is not None:  # a weight of 0.5 is not one, and stays unread
                carries_loss = flag != (name == "masked")
                trained &= carries_loss or role != "assistant"
                used |= {name} if role == "assistant" or not carries_loss else set()
        return trained

    def add_parts(self, content: Any) -> None:
        for part in content if isinstance(content, list) else [content]:
            if (text := as_text(part)) is not None:
                self.texts.append(str(text))
            elif isinstance(part, dict):
                self.add_part(part)
            else:
                raise self.refusal("structured")

    def add_part(self, part: dict[str, Any]) -> None:
        """A part says what it is in its `type`, or by its one key."""
        keys = by_key(part)
        named = next((name for name in (*_CALLS, *_RESULTS, "reasoningcontent") if name in keys), None)
        kind = column_key(str(keys.get("type", named or "text"))).replace("_", "")
        body = keys[named] if named else first_of(keys, "text", "value", "content", kind)
        if kind in _CALLS:
            self.calls += read_calls(part if body is None else body, self.row, self.field)
        elif kind in _RESULTS:
            result = by_key(body) if named and isinstance(body, dict) else keys
            message = {"role": "tool", "content": self.result_text(first_of(result, "content", "response", "value"))}
            given = {"name": result.get("name"), "tool_call_id": first_of(result, *_IDS, "id")}
            self.results.append(message | {name: str(value) for name, value in given.items() if value})
        elif kind in _REASONING or as_switch(keys.get("thought")):
            self.thoughts += filter(str.strip, [self.plain_text(body, kind)])
        elif kind in ("text", "inputtext", "outputtext", "refusal") and (text := as_text(body)) is not None:
            if body is None and "type" not in keys:
                raise self.refusal(next((name for name in part if part[name] is not None), "empty"))
            self.texts.append(str(text))
            for name in keys.keys() - {"type", "text", "value", "content", "thought", kind}:
                if not is_blank(keys[name]):
                    self.unread(next(given for given in part if name in by_key({given: True})))
        else:
            raise self.refusal(str(keys.get("type", "structured")))

    def plain_text(self, value: Any, kind: str) -> str:
        if isinstance(value, list):
            return "".join(self.plain_text(item, kind) for item in value)
        if isinstance(value, dict):
            return self.plain_text(first_of(by_key(value), "text", "reasoningtext"), kind)
        if value is None or (text := as_text(value)) is None:
            raise self.refusal(kind)
        return str(text)

    def result_text(self, value: Any) -> str:
        """A tool may answer in JSON, or in parts that hold text or JSON."""
        if (text := as_text(value)) is not None:
            return str(text)
        parts = [by_key(part) for part in value if isinstance(part, dict)] if isinstance(value, list) else []
        held = [part.keys() - {"type"} for part in parts]
        if held and len(held) == len(value) and all(names in ({"text"}, {"json"}, {"value"}) for names in held):
            return "".join(self.result_text(first_of(part, "text", "json", "value")) for part in parts)
        if any(str(part.get("type")).startswith("image") or part.keys() == {"image"} for part in parts):
            raise self.refusal("image")
        return json.dumps(typed(value), ensure_ascii=False, default=str)

    def refusal(self, kind: str) -> Exception:
        return self.row.error(f"{self.field} holds {kind} content. Only text can be trained on.")
