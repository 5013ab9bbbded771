"""Reads a row's chosen and rejected answer as two examples that begin alike."""

import os
import re
from typing import Any

from sweeper.data.chat.contents import Message
from sweeper.data.chat.conversations import untrained
from sweeper.data.rows import completions
from sweeper.data.rows.examples import Dropped, Pair, Preference
from sweeper.data.rows.fields import Fields, listed
from sweeper.data.rows.row import as_text, column_key

SIDES = ("chosen", "rejected")
NO_ANSWER = Dropped("pairs were dropped: their conversations part before an assistant's turn")
EQUAL = Dropped("pairs were dropped: their answers are equal")
_UP_TO_LAST_SPEAKER = re.compile(r".*\n\nAssistant:", re.DOTALL)  # as in Anthropic's transcripts


def read_pair(fields: Fields) -> Preference | Dropped:
    cells = [_prompt_cell(fields), _side_cell(fields, "chosen"), _side_cell(fields, "rejected")]
    if any(isinstance(cell, list | dict) for cell in cells):
        return _of_conversations(fields)
    chosen = fields.text("chosen")
    rejected = fields.text("rejected")
    if chosen.strip() == rejected.strip():
        return EQUAL
    if _has_prompt(fields):
        return Preference(completions.with_answer(fields, chosen), completions.with_answer(fields, rejected))
    return _of_whole_texts(fields, chosen, rejected)


def _has_prompt(fields: Fields) -> bool:
    return fields.format == "alpaca" or fields.has("prompt")


def _prompt_cell(fields: Fields) -> Any:
    """Returns the prompt's text or turns, or None if the row has an instruction or no prompt."""
    if fields.format == "alpaca" or not fields.has("prompt"):
        return None
    return fields.parse_turns(fields.get("prompt"))


def _side_cell(fields: Fields, side: str) -> Any:
    return fields.parse_turns(fields.get(side))


def _of_whole_texts(fields: Fields, chosen: str, rejected: str) -> Preference:
    """Takes as the prompt what both texts begin with, up to its last speaker or else its last whole word."""
    if fields.settings.format == "chat":
        raise fields.row.error("these texts have no prompt of their own to put in a chat. Remove data.format: chat.")
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    prompt_length = max(0, shared.rfind(" "), shared.rfind("\n"))
    transcript = _UP_TO_LAST_SPEAKER.match(shared)
    if transcript:
        prompt_length = transcript.end()
    prompt = completions.after_system(fields.system() or fields.settings.system, shared[:prompt_length])
    return Preference(Pair(prompt, chosen[prompt_length:]), Pair(prompt, rejected[prompt_length:]))


def _of_conversations(fields: Fields) -> Preference | Dropped:
    chosen = _side_messages(fields, "chosen")
    rejected = _side_messages(fields, "rejected")
    if chosen == rejected:
        return EQUAL
    prompt = _prompt_messages(fields)
    if not _hold_their_prompt(fields, prompt, chosen, rejected):
        chosen = prompt + chosen
        rejected = prompt + rejected
    shared = _count_shared(chosen, rejected)
    for side in (chosen, rejected):
        if len(side) == shared or side[shared]["role"] != "assistant":
            return NO_ANSWER
    system = fields.system()
    request = _prompt_cell(fields)
    tools = None
    if prompt and isinstance(request, dict):  # OpenAI's
        tools = fields.read_tools(request.get("tools"))
    return Preference(
        completions.conversation(fields, system, _trained_from(shared, chosen), tools),
        completions.conversation(fields, system, _trained_from(shared, rejected), tools),
    )


def _side_messages(fields: Fields, side: str) -> list[Message]:
    cell = _side_cell(fields, side)
    text = as_text(cell)
    if text is not None:
        return [{"role": "assistant", "content": text}]
    return fields.read_messages(listed(cell), side)


def _prompt_messages(fields: Fields) -> list[Message]:
    if not _has_prompt(fields):
        return []
    cell = _prompt_cell(fields)
    if isinstance(cell, dict):  # OpenAI's request, or a single turn
        cell = next((turns for name, turns in cell.items() if column_key(name) == "messages"), [cell])
    if isinstance(cell, list):
        return fields.read_messages(cell, "prompt")
    return [message for message in completions.read_request(fields).as_messages() if message["content"].strip()]


def _hold_their_prompt(fields: Fields, prompt: list[Message], chosen: list[Message], rejected: list[Message]) -> bool:
    """Returns whether both sides are whole conversations. Many sets repeat the prompt beside two such."""
    if not (_has_question(chosen) and _has_question(rejected)):
        return False
    contents = [message["content"] for message in chosen]
    if all(message["content"] in contents for message in prompt):
        return True
    if chosen[0]["role"] == "assistant":  # they are answers of several turns
        return False
    fields.notes.count("pairs have a prompt that is not read: both answers hold another", fields.row.place)
    return True


def _has_question(messages: list[Message]) -> bool:
    return any(message["role"] == "user" for message in messages[:-1])


def _count_shared(chosen: list[Message], rejected: list[Message]) -> int:
    """Returns how many messages both sides begin with."""
    for index, (first, second) in enumerate(zip(chosen, rejected, strict=False)):
        if first != second:
            return index
    return min(len(chosen), len(rejected))


def _trained_from(start: int, messages: list[Message]) -> list[Message]:
    return [untrained(message) for message in messages[:start]] + messages[start:]
