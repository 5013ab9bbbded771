"""Converts tool definitions and calls from each vendor's shape to the one that chat templates take."""

import json
from typing import Any

from sweeper.data.rows.row import JsonNumber, Row, column_key


def with_numbers(value: Any) -> Any:
    """Returns `value` with its numbers as numbers again, for the parts of a row that a template prints as JSON."""
    if isinstance(value, dict):
        return {name: with_numbers(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_numbers(item) for item in value]
    if isinstance(value, JsonNumber):
        return json.loads(value)
    return value


def plain_key(name: object) -> str:
    """Returns a key in the spelling by which it is looked up: `toolUse` and `tool_use` are both `tooluse`."""
    return column_key(str(name)).replace("_", "")


def by_key(value: dict[Any, Any]) -> dict[str, Any]:
    """Returns an object's items under their plain keys. Null is the same as absent."""
    return {plain_key(name): item for name, item in value.items() if item is not None}


def first_of(keys: dict[str, Any], *names: str) -> Any:
    """Returns the value of the first of these keys that is there, or None."""
    return next((keys[name] for name in names if name in keys), None)


def _parsed(value: Any) -> Any:
    """Parses JSON that is held as text, as OpenAI holds arguments. Anything else is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def read_tools(listed: list[Any], row: Row) -> list[dict[str, Any]]:
    """Returns the definitions of a row's tools, each as `{"type": "function", "function": ...}`."""
    tools = []
    for tool in map(_parsed, with_numbers(listed)):
        if not isinstance(tool, dict):
            raise row.error(f"each tool must be a JSON object, not {str(tool)[:40]!r}.")
        keys = by_key(tool)
        if "functiondeclarations" in keys:  # Gemini
            tools += read_tools(keys["functiondeclarations"], row)
        else:
            tools.append(_tool(tool))
    return tools


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    keys = by_key(tool)
    function = first_of(keys, "function", "toolspec")
    if isinstance(function, dict):
        wrapper: dict[str, Any] = {}
        if "type" not in keys:
            wrapper["type"] = "function"
        if "function" in keys:  # OpenAI's wrapper stays, with its keys in their order. Bedrock's does not.
            wrapper |= tool
        return wrapper | {"function": _function(function)}
    if "name" in keys:
        function = {name: value for name, value in tool.items() if name != "type"}
        return {"type": "function", "function": _function(function)}
    return tool  # a vendor's built-in tool


def _function(given: dict[str, Any]) -> dict[str, Any]:
    function = {}
    for name, value in given.items():
        if plain_key(name) in ("parameters", "inputschema"):
            name = "parameters"
            value = _schema(value)
        if value is not None:
            function[name] = value
    return function


def _schema(given: Any) -> Any:
    """Returns the JSON Schema of a function's parameters."""
    schema = _parsed(given)
    if isinstance(schema, dict) and list(schema) == ["json"]:  # Bedrock
        schema = _parsed(schema["json"])
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        # A file that went through Arrow lists the other tools' parameters too, as null.
        properties = {name: kind for name, kind in schema["properties"].items() if kind is not None}
        return schema | {"properties": properties}
    return schema


def read_calls(value: Any, row: Row, field: str) -> list[dict[str, Any]]:
    """Reads one call or a list of them, also from JSON text."""
    calls = _parsed(with_numbers(value))
    if not isinstance(calls, list):
        calls = [calls]
    return [_call(_parsed(call), row, field) for call in calls]


def _call(given: Any, row: Row, field: str) -> dict[str, Any]:
    outer = by_key(given) if isinstance(given, dict) else {}
    function = outer
    if isinstance(outer.get("function"), dict):
        function = by_key(outer["function"])
    if not isinstance(function.get("name"), str):
        raise row.error(f'{field} must be a call such as {{"name": ..., "arguments": ...}}, not {str(given)[:60]!r}.')
    arguments = _parsed(first_of(function, "arguments", "args", "input", "parameters") or {})
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    identifier = first_of(outer, "callid", "tooluseid", "id")
    if identifier is None:
        return call
    return {"id": str(identifier), **call}


def call_as_json(call: dict[str, Any]) -> str:
    return json.dumps(call["function"], ensure_ascii=False)


def name_results(messages: list[dict[str, Any]]) -> None:
    """Gives each result the name of the call that it answers: the one with its id, or else the first that waits."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            call_id = message.get("tool_call_id")
            answered = next((call for call in waiting if call.get("id") == call_id), waiting[0])
            message.setdefault("name", answered["function"]["name"])
            waiting.remove(answered)
        else:
            waiting = list(message.get("tool_calls", ()))


def drop_unknown_nulls(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """Takes the null arguments that the called tool does not have out of each call. Arrow adds them."""
    functions = [tool["function"] for tool in tools if "function" in tool]
    schemas = {str(function.get("name")): function.get("parameters") for function in functions}
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = _known_arguments(function["arguments"], schemas.get(function["name"]))


def _known_arguments(arguments: Any, schema: Any) -> Any:
    if not (isinstance(schema, dict) and isinstance(arguments, dict)):
        return arguments
    known = schema.get("properties") or schema
    return {name: value for name, value in arguments.items() if value is not None or name in known}
