"""A row's chosen and rejected answer, as two examples that begin alike."""

import itertools
import operator
import os
import re
from typing import Any

from sweeper.data.chat.conversations import Message, read_conversation
from sweeper.data.rows.examples import Pair, Preference
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.row import as_text, column_key

SIDES = ("chosen", "rejected")
NO_ANSWER = "pairs were dropped: their conversations part before an assistant's turn"
EQUAL = "pairs were dropped: their answers are equal"
_SPEAKER = re.compile(r".*\n\nAssistant:", re.DOTALL)  # as in Anthropic's transcripts


def read_pair(kind: str, fields: Fields) -> Preference | str:
    """Or the note that says why the row is dropped."""
    has_prompt = kind == "alpaca" or "prompt" in (*fields.columns, *fields.templates)
    prompt = fields.get("prompt") if has_prompt and kind != "alpaca" else None
    if any(isinstance(fields.structured(value), list | dict) for value in (prompt, *map(fields.get, SIDES))):
        return _of_conversations(kind, fields, has_prompt)
    chosen, rejected = map(fields.text, SIDES)
    if chosen.strip() == rejected.strip():
        return EQUAL
    if has_prompt:
        return Preference(*(fields.answered(kind, answer) for answer in (chosen, rejected)))
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    turn = _SPEAKER.match(shared)
    start = turn[0] if turn else shared[: max(0, *map(shared.rfind, " \n"))]
    if fields.is_chat:
        raise fields.row.error("these texts have no prompt of their own to put in a chat. Remove data.format: chat.")
    lead = f"{system}\n\n" if (system := fields.system() or fields.default_system) else ""
    return Preference(*(Pair(lead + start, text[len(start) :]) for text in (chosen, rejected)))


def _of_conversations(kind: str, fields: Fields, has_prompt: bool) -> Preference | str:
    sides = [_turns(fields, role) for role in SIDES]
    if sides[0] == sides[1]:
        return EQUAL
    given = _context(kind, fields) if has_prompt else []
    # Many sets repeat the prompt beside two whole conversations.
    is_whole = all(any(turn["role"] == "user" for turn in side[:-1]) for side in sides)
    if given and is_whole and not all(turn["content"] in [each["content"] for each in sides[0]] for turn in given):
        is_whole = sides[0][0]["role"] != "assistant"
        if is_whole:
            fields.notes.count("pairs have a prompt that is not read: both answers hold another", fields.row.place)
    whole = [side if is_whole else given + side for side in sides]
    shared = len(list(itertools.takewhile(bool, map(operator.eq, *whole))))
    if any(len(side) == shared or side[shared]["role"] != "assistant" for side in whole):
        return NO_ANSWER
    system = fields.system()
    found = [[turn | {"untrained": True} for turn in side[:shared]] + side[shared:] for side in whole]
    asked = fields.structured(fields.get("prompt")) if given and kind != "alpaca" else None
    tools = fields.tools_in(asked) if isinstance(asked, dict) else None
    return Preference(*(fields.chat(system, turns, tools) for turns in found))


def _turns(fields: Fields, role: str) -> list[Message]:
    value: Any = fields.structured(fields.get(role))
    if (text := as_text(value)) is not None:
        return [{"role": "assistant", "content": text}]
    turns = value if isinstance(value, list) else [value]
    return read_conversation(turns, fields.row, str(fields.name(role)), fields.unread_keys.setdefault)


def _context(kind: str, fields: Fields) -> list[Message]:
    value = None if kind == "alpaca" else fields.structured(fields.get("prompt"))
    if isinstance(value, dict):  # OpenAI's
        value = next((turns for name, turns in value.items() if column_key(name) == "messages"), [value])
    if isinstance(value, list):
        return read_conversation(value, fields.row, str(fields.name("prompt")), fields.unread_keys.setdefault)
    return [turn for turn in fields.as_turns(kind, "")[:-1] if turn["content"].strip()]
