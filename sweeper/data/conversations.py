"""OpenAI messages, ShareGPT turns and alternating strings, all to one list of `{role, content}`."""

import ast
import json
from typing import Any

from sweeper.data.json_files import parse_json
from sweeper.data.rows import Literal, Row, as_text, column_key
from sweeper.errors import suggest

Message = dict[str, Any]

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant",
    "ai": "assistant", "bing": "assistant", "bard": "assistant", "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "function_response": "tool", "ipython": "tool",
}  # fmt: skip


def as_list(value: Any, row: Row, field: str) -> list[Any]:
    """A list, also when a table's cell holds it as JSON or as Python wrote it."""
    if isinstance(value, str) and value.strip():
        for parse in (parse_json, ast.literal_eval):
            try:
                value = parse(value.strip())
                break
            except (ValueError, SyntaxError, RecursionError, MemoryError):
                continue
    if not value:
        return []
    if not isinstance(value, list):
        raise row.error(f"{field} must be a list, not {str(value)[:40]!r}.")
    return value


def read_conversation(value: Any, row: Row, field: str) -> list[Message]:
    return [_message(turn, index, row, f"{field}[{index}]") for index, turn in enumerate(as_list(value, row, field))]


def _message(turn: Any, index: int, row: Row, field: str) -> Message:
    if not isinstance(turn, dict):
        return {"role": ("user", "assistant")[index % 2], "content": _content(turn, row, field)}
    turn = {column_key(str(name)): value for name, value in turn.items()}
    speaker = turn.get("role") or turn.get("from") or turn.get("speaker")
    if speaker is None:
        raise row.error(f"{field} has no role. Each turn needs role and content, or from and value.")
    role = _ROLES.get(column_key(str(speaker)))
    if role is None:
        raise row.error(f"{field} has the unknown role {speaker!r}. {suggest(str(speaker), _ROLES)}")
    held = [name for name in ("content", "value", "text") if name in turn]
    if not held and not turn.get("tool_calls"):
        raise row.error(f"{field} has no content.")
    content = next((turn[name] for name in held if turn[name] is not None), None)
    message: Message = {"role": role, "content": _content(content, row, field)}
    message |= {name: turn[name] for name in ("name", "tool_call_id") if turn.get(name)}
    if turn.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in as_list(turn["tool_calls"], row, f"{field}.tool_calls")]
    if as_text(turn.get("weight")) in ("0", "0.0", "false"):
        message["untrained"] = True
    return message


def _content(content: Any, row: Row, field: str) -> str:
    if (text := as_text(content)) is not None:
        return str(text)
    parts = []
    for part in content if isinstance(content, list) else [content]:
        text = as_text(part.get("text") if isinstance(part, dict) else part)
        if text is None or (isinstance(part, dict) and part.get("text") is None):
            kind = part.get("type", "structured") if isinstance(part, dict) else "structured"
            raise row.error(f"{field} holds {kind} content. Only text can be trained on.")
        parts.append(text)
    return "".join(parts)


def typed(value: Any) -> Any:
    """Numbers as numbers again, for the parts of a row that a template prints as JSON."""
    if isinstance(value, dict):
        return {name: typed(item) for name, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    return json.loads(value) if isinstance(value, Literal) else value


def _tool_call(call: Any) -> Any:
    """OpenAI writes arguments as a JSON string; chat templates expect a mapping."""
    call = typed(call)
    function = call.get("function", call) if isinstance(call, dict) else {}
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        try:
            function["arguments"] = json.loads(function["arguments"])
        except ValueError:
            return call
    return call
