"""Reads a row's better and worse answer as two examples that begin alike.

`sides.py`, `judged.py` and `ranked.py` find the two answers. This module puts the prompt before them.
"""

import os
import re
from dataclasses import replace
from typing import Any

from sweeper.data.chat.contents import Message
from sweeper.data.chat.conversations import untrained
from sweeper.data.rows import completions, transcripts
from sweeper.data.rows.examples import Dropped, Outline, Preference
from sweeper.data.rows.fields import Fields, listed
from sweeper.data.rows.pairs import judged, ranked
from sweeper.data.rows.pairs.sides import Side, Sides, read_labelled
from sweeper.data.rows.row import as_text, column_key

SIDES = ("chosen", "rejected")
NO_ANSWER = Dropped("pairs were dropped: their conversations part before an assistant's turn")
EQUAL = Dropped("pairs were dropped: their answers are equal")
_UP_TO_LAST_SPEAKER = re.compile(r".*\n\nAssistant:", re.DOTALL)  # as in Anthropic's transcripts


def read_pair(fields: Fields) -> Preference | Dropped:
    sides = _find_sides(fields)
    if isinstance(sides, Dropped):
        return sides
    sides = _with_turns(fields, sides)
    chosen = as_text(sides.chosen.cell)
    rejected = as_text(sides.rejected.cell)
    if chosen is None or rejected is None or isinstance(_prompt_cell(fields), list | dict):
        return _of_conversations(fields, sides)
    if chosen.strip() == rejected.strip():
        return EQUAL
    if not _has_prompt(fields):
        return _of_whole_texts(fields, str(chosen), str(rejected))
    asked = _prompt_transcript(fields)
    if asked:
        return Preference(*(completions.of_transcript(fields, asked, answer) for answer in (chosen, rejected)))
    return Preference(completions.with_answer(fields, str(chosen)), completions.with_answer(fields, str(rejected)))


def has_its_answers(fields: Fields) -> bool:
    """Returns whether the row has answers to compare, which the names of their columns do not always tell."""
    if fields.has("answers") and "answers" not in fields.named:
        return ranked.items_of(fields) is not None
    if fields.has("answer_a") and "answer_a" not in fields.named:
        return not judged.has_third_answer(fields)
    return True


def _find_sides(fields: Fields) -> Sides | Dropped:
    if fields.has("answers") or fields.has("ranked"):
        return ranked.read_ranked(fields)
    if fields.has("answer_a"):
        return judged.read_judged(fields)
    return read_labelled(fields)


def _with_turns(fields: Fields, sides: Sides) -> Sides:
    """Returns the sides with their turns, where a cell spells a list of them or both cells are transcripts."""
    cells = [fields.parse_turns(side.cell) for side in (sides.chosen, sides.rejected)]
    if fields.settings.makes_turns and all(isinstance(cell, str) for cell in cells):
        # Beside a prompt, an answer with words before its `Human:` has only made up the next turn.
        may_be_whole = not _has_prompt(fields) or all(map(transcripts.opens_with_user, cells))
        conversations = list(map(transcripts.whole, cells))
        if may_be_whole and all(conversations):
            completions.note_transcript(fields)
            cells = list(conversations)
    return replace(sides, chosen=Side(cells[0], sides.chosen.role), rejected=Side(cells[1], sides.rejected.role))


def _has_prompt(fields: Fields) -> bool:
    return fields.format == "alpaca" or fields.has("prompt")


def _prompt_cell(fields: Fields) -> Any:
    """Returns the prompt's text or turns, or None if the row has an instruction or no prompt."""
    if fields.format == "alpaca" or not fields.has("prompt"):
        return None
    return fields.parse_turns(fields.get("prompt"))


def _prompt_transcript(fields: Fields) -> list[Message]:
    """Returns the turns of a prompt that is a transcript and awaits the assistant, or else none."""
    request = completions.read_request(fields)
    answer = "Assistant:" if transcripts.opens_with_user(request.prompt) else ""
    return completions.transcript_in(fields, request, answer)


def _of_whole_texts(fields: Fields, chosen: str, rejected: str) -> Preference:
    """Takes as the prompt what both texts begin with, up to its last speaker or else its last whole word."""
    if fields.has("answer_a"):
        options = [fields.named | {"prompt": name} for name in fields.unread_texts()]
        hints = [line for columns in options for line in fields.hint(f"If it is {columns['prompt']}", [columns])]
        raise fields.row.error("\n  ".join(["no column is known to hold the prompt of these two answers.", *hints]))
    if fields.settings.format == "chat":
        raise fields.row.error("these texts have no prompt of their own to put in a chat. Remove data.format: chat.")
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    prompt_length = max(0, shared.rfind(" "), shared.rfind("\n"))
    transcript = _UP_TO_LAST_SPEAKER.match(shared)
    if transcript:
        prompt_length = transcript.end()
    system = completions.system_lead(fields.system() or fields.settings.system)
    prompt = Outline(system=system, body=shared[:prompt_length])
    return Preference(prompt.with_answer(chosen[prompt_length:]), prompt.with_answer(rejected[prompt_length:]))


def _of_conversations(fields: Fields, sides: Sides) -> Preference | Dropped:
    chosen = _side_messages(fields, sides.chosen)
    rejected = _side_messages(fields, sides.rejected)
    if chosen == rejected:
        return EQUAL
    prompt = [] if sides.hold_prompt else _prompt_messages(fields)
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


def _side_messages(fields: Fields, side: Side) -> list[Message]:
    text = as_text(side.cell)
    if text is not None:
        return [{"role": "assistant", "content": text}]
    turns = listed(side.cell)
    if len(turns) == 1 and isinstance(turns[0], str):  # a lone text is no user's turn here
        return [{"role": "assistant", "content": turns[0]}]
    return fields.read_messages(turns, side.role)


def _prompt_messages(fields: Fields) -> list[Message]:
    if not _has_prompt(fields):
        return []
    cell = _prompt_cell(fields)
    if isinstance(cell, dict):  # OpenAI's request, or a single turn
        cell = next((turns for name, turns in cell.items() if column_key(name) == "messages"), [cell])
    if isinstance(cell, list):
        return fields.read_messages(cell, "prompt")
    asked = _prompt_transcript(fields)
    if asked:
        completions.note_transcript(fields)
        return transcripts.merged(asked)
    return [message for message in completions.read_request(fields).as_messages() if message["content"].strip()]


def _hold_their_prompt(fields: Fields, prompt: list[Message], chosen: list[Message], rejected: list[Message]) -> bool:
    """Returns whether both sides are whole conversations. Many sets repeat the prompt beside two such."""
    if not (_has_question(chosen) and _has_question(rejected)):
        return False
    contents = [(message["content"] or "").strip() for message in chosen]
    if all((message["content"] or "").strip() in contents for message in prompt):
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
