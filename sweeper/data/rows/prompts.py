"""Finds the rows whose answer has no prompt. Such a row teaches the model to give that answer unasked.

A prompt that is null, or a table's empty cell, is missing, and its row is dropped. One that is written as "" may be
meant, so its row is only counted.
"""

from collections.abc import Iterator

from sweeper.data.chat.conversations import Message
from sweeper.data.rows.examples import Conversation, Example, Pair, Preference
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.row import is_missing

NO_PROMPT = "rows were dropped: they have an answer with no prompt"
EMPTY_PROMPT = "rows have an empty prompt, and are trained as answers to nothing"


def admits(example: Example, fields: Fields) -> bool:
    """Returns whether the row is kept. One whose prompt is missing or empty is counted."""
    if isinstance(example, Preference):
        example = example.chosen
    if not isinstance(example, Pair | Conversation):
        return True
    if _has_nothing_to_fill_in(fields):
        note: str | None = NO_PROMPT
    elif isinstance(example, Conversation) and not fields.became_chat:
        note = _note_on_turns(example.messages)
    else:
        note = _note_on_columns(fields)
    if note is not None:
        fields.notes.count(note, fields.row.place, _fix(fields))
    return note != NO_PROMPT


def _has_nothing_to_fill_in(fields: Fields) -> bool:
    """Returns whether every column that the prompt's template names is missing. Its own words ask nothing."""
    values = [fields.values.get(name) for name in fields.parser.prompt_variables]
    return bool(values) and all(map(is_missing, values))


def _note_on_columns(fields: Fields) -> str | None:
    """A context does not stand in for a missing prompt. Alpaca's input does, since many sets ask there."""
    role = "instruction" if fields.kind == "alpaca" else "prompt"
    if role not in fields.columns and role not in fields.templates:  # a pair whose answers hold their prompt
        return None
    history, request, extra = fields.request(fields.kind)
    if is_missing(fields.get(role)) and not extra.strip():
        return NO_PROMPT
    earlier = [asked for asked, _ in history]
    if any(map(is_missing, earlier)):
        return NO_PROMPT
    if not all(asked.strip() for asked in [*earlier, request + extra]):
        return EMPTY_PROMPT
    return None


def _note_on_turns(messages: list[Message]) -> str | None:
    """An assistant may open a conversation, so long as somebody else speaks in it."""
    if {message["role"] for message in messages} == {"assistant"}:
        return NO_PROMPT
    blank = list(_blank_requests(messages))
    if any(map(is_missing, blank)):
        return NO_PROMPT
    return EMPTY_PROMPT if blank else None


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


def _fix(fields: Fields) -> str | None:
    column = fields.columns.get("completion") or fields.columns.get("output")
    if column is None:
        return None
    return f"If answers alone are meant, read them as plain text. Write under data: columns: {{text: {column}}}"
