"""Sorts the content of one turn, in any vendor's parts, into text, reasoning, tool calls and tool results."""

import json
from collections.abc import Callable
from typing import Any

from sweeper.data.chat.tools import by_key, first_of, plain_key, read_calls, with_numbers
from sweeper.data.rows.row import Row, as_switch, as_text, is_blank
from sweeper.errors import InputError

Message = dict[str, Any]  # chat templates take dictionaries

# Keys are as `plain_key` spells them.
REASONING_KEYS = ("reasoningcontent", "thinking", "reasoning", "thought", "reasoningtext")
CALL_KEYS = ("toolcalls", "functioncall", "toolcall", "tooluse")
ID_KEYS = ("toolcallid", "callid", "tooluseid")
_RESULT_KEYS = ("toolresult", "functionresponse")
_TEXT_KINDS = ("text", "inputtext", "outputtext", "refusal")


class Contents:
    """Collects what one turn holds. `unread` is told of each key that means nothing here."""

    def __init__(self, row: Row, field: str, unread: Callable[[str], None]) -> None:
        self.row = row
        self.field = field
        self.unread = unread
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []

    def add_calls(self, value: Any) -> None:
        self.calls += read_calls(value, self.row, self.field)

    def add_call_turn(self, value: Any) -> None:
        """Adds the content of a turn that is a call. As text, it may be in tags, and come after reasoning."""
        if isinstance(value, str):
            thought, closer, value = value.rpartition("</think>")
            if closer:
                self.texts.append(thought + closer)
            value = value.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
        self.add_calls(value)

    def add_result_text(self, value: Any) -> None:
        """Adds the content of a turn that is a tool's result."""
        self.texts.append(self._result_text(value))

    def add_parts(self, content: Any) -> None:
        """Adds a text, a part, or a list of either."""
        if not isinstance(content, list):
            content = [content]
        for part in content:
            text = as_text(part)
            if text is not None:
                self.texts.append(str(text))
            elif isinstance(part, dict):
                self._add_part(part)
            else:
                raise self._not_text("structured")

    def _add_part(self, part: dict[str, Any]) -> None:
        """Adds a part, which says what it is in its `type`, or by the one key that wraps its body."""
        keys = by_key(part)
        wrapper = next((name for name in (*CALL_KEYS, *_RESULT_KEYS, "reasoningcontent") if name in keys), None)
        if wrapper:
            kind = plain_key(keys.get("type", wrapper))
            body = keys[wrapper]
        else:
            kind = plain_key(keys.get("type", "text"))
            body = first_of(keys, "text", "value", "content", kind)

        if kind in CALL_KEYS:
            self.add_calls(part if body is None else body)
        elif kind in _RESULT_KEYS:
            self._add_result(keys, wrapper)
        elif kind in REASONING_KEYS or as_switch(keys.get("thought")):
            self._add_thought(body, kind)
        else:
            self._add_text(part, body, kind)

    def _add_result(self, keys: dict[str, Any], wrapper: str | None) -> None:
        if wrapper and isinstance(keys[wrapper], dict):
            keys = by_key(keys[wrapper])
        message = {"role": "tool", "content": self._result_text(first_of(keys, "content", "response", "value"))}
        if keys.get("name"):
            message["name"] = str(keys["name"])
        call_id = first_of(keys, *ID_KEYS, "id")
        if call_id:
            message["tool_call_id"] = str(call_id)
        self.results.append(message)

    def _add_thought(self, body: Any, kind: str) -> None:
        thought = self._thought_text(body, kind)
        if thought.strip():
            self.thoughts.append(thought)

    def _add_text(self, part: dict[str, Any], body: Any, kind: str) -> None:
        keys = by_key(part)
        text = as_text(body)
        if kind not in _TEXT_KINDS or text is None:
            raise self._not_text(str(keys.get("type", "structured")))
        if body is None and "type" not in keys:  # such as {"image": ...}
            raise self._not_text(next((name for name in part if part[name] is not None), "empty"))
        self.texts.append(str(text))
        for name, value in part.items():
            if plain_key(name) not in ("type", "text", "value", "content", "thought", kind) and not is_blank(value):
                self.unread(str(name))

    def _thought_text(self, value: Any, kind: str) -> str:
        if isinstance(value, list):
            return "".join(self._thought_text(item, kind) for item in value)
        if isinstance(value, dict):
            return self._thought_text(first_of(by_key(value), "text", "reasoningtext"), kind)
        text = as_text(value)
        if value is None or text is None:
            raise self._not_text(kind)
        return str(text)

    def _result_text(self, value: Any) -> str:
        """Returns a tool's result as text. A tool may answer in JSON, or in parts that hold text or JSON."""
        text = as_text(value)
        if text is not None:
            return str(text)
        if isinstance(value, list) and value:
            if all(map(_is_text_or_json_part, value)):
                return "".join(self._result_text(first_of(by_key(part), "text", "json", "value")) for part in value)
            if any(map(_is_image_part, value)):
                raise self._not_text("image")
        return json.dumps(with_numbers(value), ensure_ascii=False, default=str)

    def _not_text(self, kind: str) -> InputError:
        return self.row.error(f"{self.field} holds {kind} content. Only text can be trained on.")


def _is_text_or_json_part(part: Any) -> bool:
    return isinstance(part, dict) and by_key(part).keys() - {"type"} in ({"text"}, {"json"}, {"value"})


def _is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    keys = by_key(part)
    return str(keys.get("type")).startswith("image") or keys.keys() == {"image"}
