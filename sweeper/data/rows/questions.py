"""Builds the example of a row that need only hold a prompt, as text or as messages."""

from dataclasses import replace

from sweeper.data.chat.contents import Message
from sweeper.data.chat.conversations import untrained
from sweeper.data.rows import answers, completions, prompts
from sweeper.data.rows.examples import Conversation, Dropped, Prompt
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.layouts import RIGHT_ANSWERS, reference_role
from sweeper.data.rows.row import as_text, column_key, is_blank

# Unless `data.columns` names one, a row's reference is in the first of these that it fills.
_REFERENCES = ("answer", "solution", "ground_truth", "reference", "response", "output", "target", *RIGHT_ANSWERS[1:])
_STAND_IN = " ."  # A template shows where a prompt ends only once an answer follows it.
_NO_PROMPT = Dropped("rows were dropped: they have no prompt")


def read_prompt(fields: Fields) -> Prompt | Dropped:
    if fields.format == "chat":
        return _of_messages(fields, fields.read_messages(fields.get("messages"), "messages"))
    if fields.format == "completion":
        turns = fields.parse_turns(fields.get("prompt"))
        if isinstance(turns, list):
            return _of_messages(fields, fields.read_messages(turns, "prompt"))
    return _of_text(fields)


def _of_text(fields: Fields) -> Prompt | Dropped:
    request = completions.read_request(fields)
    if not (request.prompt + request.input).strip() or prompts.has_nothing_to_fill_in(fields):
        return _NO_PROMPT
    reference, *others = _references(fields) or [""]
    exchange = replace(completions.with_answer(fields, reference or _STAND_IN), other_answers=tuple(others))
    given: str | list[Message] = request.as_messages()[-1]["content"]
    if isinstance(exchange, Conversation) and fields.settings.format == "chat":
        given = _context_of(exchange)
    return Prompt(exchange, has_reference=bool(reference), given=given)


def _of_messages(fields: Fields, messages: list[Message]) -> Prompt | Dropped:
    reference, *others = _references(fields) or [""]
    answer: Message = {"role": "assistant", "content": reference or _STAND_IN}
    has_reference = bool(reference)
    if messages and messages[-1]["role"] == "assistant":
        if fields.format != "chat":
            raise fields.row.error("the prompt ends with an assistant's turn, so it asks nothing. Remove that turn.")
        *messages, last = messages
        if not fields.has("completion") and _says_anything(last):
            answer = {name: value for name, value in last.items() if name != "untrained"}
            has_reference = True
            others = []
    if not any(_says_anything(message) for message in messages if message["role"] != "system"):
        return _NO_PROMPT
    exchange = completions.conversation(fields, fields.system(), [*map(untrained, messages), answer])
    exchange = replace(exchange, other_answers=tuple(others))
    return Prompt(exchange, has_reference, given=_context_of(exchange))


def _says_anything(message: Message) -> bool:
    return bool((message["content"] or "").strip() or message.get("tool_calls"))


def _context_of(exchange: Conversation) -> list[Message]:
    """Returns the messages before the answer, without sweeper's own mark on them."""
    return [{name: value for name, value in turn.items() if name != "untrained"} for turn in exchange.messages[:-1]]


def _references(fields: Fields) -> list[str]:
    """Returns the row's right answers, of which there may be none."""
    role = reference_role(fields.format)
    if fields.has(role) or fields.has("answers"):
        return answers.distinct(_named_references(fields, role))
    for name in _REFERENCES:
        if name in map(column_key, fields.columns.values()):
            continue
        cell = fields.values.get(name)
        texts = [as_text(cell) or ""]
        if name in RIGHT_ANSWERS:  # In another column, a list may be of tests, and is left to the rewards.
            texts = answers.texts_in(cell, name) or texts
        texts = answers.distinct(texts)
        if len(texts) > 1:
            fields.note(answers.SEVERAL)
        if texts:
            return texts
    return []


def _named_references(fields: Fields, role: str) -> list[str]:
    if role in fields.columns and is_blank(fields.values.get(fields.columns[role])):
        return []
    value = fields.values.get(fields.columns.get(role, ""))
    is_one_object = isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict)
    if is_one_object and answers.texts_in(value, role) is None:  # as TRL writes a chat's completion
        return [str(fields.read_messages(value, role)[-1]["content"] or "")]
    return answers.read_answers(fields)
