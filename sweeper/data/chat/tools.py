"""Tool definitions and calls, from each vendor's shape to the one that chat templates take."""

import json
from typing import Any

from sweeper.data.rows.row import Literal, Row, column_key


def typed(value: Any) -> Any:
    """Numbers as numbers again, for the parts of a row that a template prints as JSON."""
    if isinstance(value, dict):
        return {name: typed(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [typed(item) for item in value]
    return json.loads(value) if isinstance(value, Literal) else value


def by_key(value: dict[Any, Any]) -> dict[str, Any]:
    """`toolUse` and `tool_use` are one key: `tooluse`. Null is the same as absent."""
    return {column_key(str(name)).replace("_", ""): item for name, item in value.items() if item is not None}


def first_of(keys: dict[str, Any], *names: str) -> Any:
    return next((keys[name] for name in names if name in keys), None)


def _parsed(value: Any) -> Any:
    """JSON that is held as text, as OpenAI holds arguments."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def read_tools(listed: list[Any], row: Row) -> list[dict[str, Any]]:
    tools = []
    for tool in map(_parsed, typed(listed)):
        if not isinstance(tool, dict):
            raise row.error(f"each tool must be a JSON object, not {str(tool)[:40]!r}.")
        keys = by_key(tool)
        if "functiondeclarations" in keys:  # Gemini
            tools += read_tools(keys["functiondeclarations"], row)
        elif isinstance(function := first_of(keys, "function", "toolspec"), dict):
            beside = {name: value for name, value in tool.items() if "function" in keys}
            tools.append((beside if "type" in keys else {"type": "function"} | beside) | _function(function))
        elif "name" in keys:
            tools.append({"type": "function"} | _function({name: tool[name] for name in tool if name != "type"}))
        else:  # a vendor's built-in tool
            tools.append(tool)
    return tools


def _function(given: dict[str, Any]) -> dict[str, Any]:
    function = {}
    for name, value in given.items():
        if by_key({name: True}).keys() & {"parameters", "inputschema"}:
            name, value = "parameters", _parsed(value)
            value = _parsed(value["json"]) if isinstance(value, dict) and list(value) == ["json"] else value  # Bedrock
            if isinstance(value, dict) and isinstance(properties := value.get("properties"), dict):
                # A file that went through Arrow lists the other tools' parameters too, as null.
                value = value | {"properties": {key: kind for key, kind in properties.items() if kind is not None}}
        if value is not None:
            function[name] = value
    return {"function": function}


def read_calls(value: Any, row: Row, field: str) -> list[dict[str, Any]]:
    """One call or a list of them, also as JSON text."""
    value = _parsed(typed(value))
    return [_call(_parsed(call), row, field) for call in (value if isinstance(value, list) else [value])]


def _call(call: Any, row: Row, field: str) -> dict[str, Any]:
    outer = by_key(call) if isinstance(call, dict) else {}
    inner = by_key(outer["function"]) if isinstance(outer.get("function"), dict) else outer
    if not isinstance(inner.get("name"), str):
        raise row.error(f'{field} must be a call such as {{"name": ..., "arguments": ...}}, not {str(call)[:60]!r}.')
    arguments = _parsed(first_of(inner, "arguments", "args", "input", "parameters") or {})
    identifier = first_of(outer, "callid", "tooluseid", "id")
    function = {"type": "function", "function": {"name": inner["name"], "arguments": arguments}}
    return function if identifier is None else {"id": str(identifier)} | function


def match_up(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """Gives each result its call's name, and takes out null arguments that the called tool does not have."""
    functions = [tool["function"] for tool in tools if "function" in tool]
    schemas = {str(function.get("name")): function.get("parameters") for function in functions}
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            answered = next((call for call in waiting if call.get("id") == message.get("tool_call_id")), waiting[0])
            message.setdefault("name", answered["function"]["name"])
            waiting.remove(answered)
            continue
        waiting = list(message.get("tool_calls", ()))
        for function in (call["function"] for call in waiting):
            schema, arguments = schemas.get(function["name"]), function["arguments"]
            if isinstance(schema, dict) and isinstance(arguments, dict):
                known = schema.get("properties") or schema
                function["arguments"] = {
                    name: value for name, value in arguments.items() if value is not None or name in known
                }
