"""Finds the rows whose answer has no prompt. Such a row teaches the model to give that answer unasked.

A prompt that is null, or a table's empty cell, is missing, and its row is dropped. One that is written as "" may be
meant, so its row is only counted.
"""

import enum
from collections.abc import Iterator

from sweeper.data.chat.contents import Message
from sweeper.data.rows.completions import read_request
from sweeper.data.rows.examples import Conversation, Example, Pair, Preference
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.row import is_missing


class _Fault(enum.Enum):
    """Names what is wrong with a row's prompt. Each value is the text of its note."""

    NO_PROMPT = "rows were dropped: they have an answer with no prompt"
    EMPTY_PROMPT = "rows have an empty prompt, and are trained as answers to nothing"


def admits(example: Example, fields: Fields) -> bool:
    """Returns whether the row is kept. One whose prompt is missing or empty is counted."""
    if isinstance(example, Preference):
        example = example.chosen
    if not isinstance(example, Pair | Conversation):
        return True
    if has_nothing_to_fill_in(fields):
        fault: _Fault | None = _Fault.NO_PROMPT
    elif isinstance(example, Conversation) and not fields.became_chat:
        fault = _fault_in_turns(example.messages)
    else:
        fault = _fault_in_columns(fields)
    if fault is not None:
        fields.note(fault.value, lambda: _hints(fields))
    return fault is not _Fault.NO_PROMPT


def has_nothing_to_fill_in(fields: Fields) -> bool:
    """Returns whether every column that the prompt's template names is missing. Its own words ask nothing."""
    values = [fields.values.get(name) for name in fields.settings.prompt_template_columns]
    return bool(values) and all(map(is_missing, values))


def _fault_in_columns(fields: Fields) -> _Fault | None:
    """Checks the prompt's column.

    A context does not stand in for a missing prompt. Alpaca's input does, since many sets ask there.
    """
    role = "instruction" if fields.format == "alpaca" else "prompt"
    if not fields.has(role):  # a pair whose answers hold their prompt
        return None
    request = read_request(fields)
    if is_missing(fields.get(role)) and not request.input.strip():
        return _Fault.NO_PROMPT
    earlier = [asked for asked, _ in request.history]
    if any(map(is_missing, earlier)):
        return _Fault.NO_PROMPT
    if not all(asked.strip() for asked in [*earlier, request.prompt + request.input]):
        return _Fault.EMPTY_PROMPT
    return None


def _fault_in_turns(messages: list[Message]) -> _Fault | None:
    """Checks a conversation's turns. An assistant may open it, so long as somebody else speaks in it."""
    if {message["role"] for message in messages} == {"assistant"}:
        return _Fault.NO_PROMPT
    blank = list(_blank_requests(messages))
    if any(map(is_missing, blank)):
        return _Fault.NO_PROMPT
    if blank:
        return _Fault.EMPTY_PROMPT
    return None


def _blank_requests(messages: list[Message]) -> Iterator[str]:
    """Yields the user's blank turns that are all that an answer follows."""
    since_answer: list[Message] = []
    for message in messages:
        if message["role"] == "assistant":
            if all(turn["role"] == "user" and not turn["content"].strip() for turn in since_answer):
                yield from (turn["content"] for turn in since_answer)
            since_answer = []
        elif message["role"] != "system":
            since_answer.append(message)


def _hints(fields: Fields) -> list[str]:
    column = fields.columns.get("completion") or fields.columns.get("output")
    if column is None or fields.settings.system:  # plain text has no place for a system prompt
        return []
    kept = {role: name for role, name in fields.named.items() if role == "keep"}
    return fields.hint("To train on the answers alone, as plain text", [kept | {"text": column}])
