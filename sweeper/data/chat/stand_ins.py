"""Makes messages with a mark in place of each text. Where the marks end up shows what a chat template does."""

from typing import Any, NamedTuple

from sweeper.data.chat.contents import Message


def mark(name: object) -> str:
    """Returns text that no template prints by itself, and that escaping and trimming leave alone."""
    return f"7319_{name}_7319"


def call(name: object) -> dict[str, Any]:
    return {"type": "function", "function": {"name": mark(name), "arguments": {"key": mark(f"{name}_value")}}}


_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "key"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": mark("tool"), "description": "", "parameters": _SCHEMA}}]
USER: Message = {"role": "user", "content": mark("user")}
ANSWER: Message = {"role": "assistant", "content": mark("answer")}
CALL: Message = {"role": "assistant", "content": None, "tool_calls": [call("call")]}
RESULT: Message = {"role": "tool", "content": mark("result"), "name": mark("call")}


class Shape(NamedTuple):
    """Describes a message without its words."""

    role: str
    has_text: bool | None  # None where the content is None, and not empty
    has_reasoning: bool
    call_count: int


def shapes_of(messages: list[Message]) -> tuple[Shape, ...]:
    shapes = []
    for message in messages:
        content = message["content"]
        shapes.append(
            Shape(
                role=message["role"],
                has_text=None if content is None else bool(content),
                has_reasoning=bool(message.get("reasoning_content")),
                call_count=len(message.get("tool_calls", ())),
            )
        )
    return tuple(shapes)


def of_shape(shape: Shape, index: int) -> Message:
    """Returns a message of this shape. Its text is `mark(index)`."""
    message: Message = {"role": shape.role, "content": None}
    if shape.has_text:
        message["content"] = mark(index)
    elif shape.has_text is not None:
        message["content"] = ""
    if shape.has_reasoning:
        message["reasoning_content"] = mark(f"{index}_why")
    if shape.call_count:
        message["tool_calls"] = [call(f"{index}_{number}") for number in range(shape.call_count)]
    if shape.role == "tool":
        message["name"] = "tool"
    return message


def marks_in(message: Message) -> dict[str, str]:
    """Returns the marks of a message that `of_shape` made, by the words for what each stands in for."""
    marks = {}
    if message["content"]:
        marks["the text"] = message["content"]
    if "reasoning_content" in message:
        marks["the reasoning"] = message["reasoning_content"]
    for number, tool_call in enumerate(message.get("tool_calls", ()), start=1):
        marks[f"tool call {number}"] = tool_call["function"]["arguments"]["key"]
    return marks
