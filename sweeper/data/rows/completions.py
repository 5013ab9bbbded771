"""Builds the example of a row that has a prompt and an answer: a conversation, or two plain texts."""

from dataclasses import dataclass
from typing import Any

from sweeper.data.chat.contents import Message
from sweeper.data.chat.conversations import as_list, untrained
from sweeper.data.chat.tools import drop_unknown_nulls, name_results
from sweeper.data.rows.examples import Conversation, Pair
from sweeper.data.rows.fields import Fields, listed
from sweeper.data.rows.row import Missing, as_text


@dataclass(frozen=True)
class Request:
    """Holds what a row asks. Only Alpaca's rows have an input or a history."""

    prompt: str
    input: str
    history: list[tuple[str, str]]  # each earlier instruction, with its response

    def as_messages(self) -> list[Message]:
        messages = []
        for instruction, response in self.history:
            messages.append({"role": "user", "content": instruction})
            messages.append({"role": "assistant", "content": response})
        question = self.prompt
        if self.input.strip():
            question = f"{self.prompt}\n\n{self.input}"
        messages.append({"role": "user", "content": question})
        return messages

    def as_alpaca_prompt(self) -> str:
        text = ""
        for instruction, response in self.history:
            text += f"### Instruction:\n{instruction}\n\n### Response:\n{response}\n\n"
        text += f"### Instruction:\n{self.prompt}\n\n"
        if self.input.strip():
            text += f"### Input:\n{self.input}\n\n"
        return text + "### Response:\n"


def read_request(fields: Fields) -> Request:
    if fields.format == "alpaca":
        return Request(history=_history(fields), prompt=fields.text("instruction"), input=fields.text("input"))
    prompt = "\n\n".join([*fields.passages(), fields.text("prompt")])
    return Request(prompt, input="", history=[])


def _history(fields: Fields) -> list[tuple[str, str]]:
    name = str(fields.name("history"))
    history = []
    for exchange in as_list(fields.get("history"), fields.row, name):
        texts = [as_text(part) for part in exchange] if isinstance(exchange, list | tuple) else []
        if len(texts) != 2 or texts[0] is None or texts[1] is None:
            raise fields.row.error(f"{name} must be a list of [instruction, response] pairs.")
        instruction = Missing() if exchange[0] is None else texts[0]
        history.append((instruction, texts[1]))
    return history


def with_answer(fields: Fields, answer: str, trains_history: bool = False) -> Pair | Conversation:
    """Returns the row's prompt or instruction with `answer`, as a conversation if it goes in the chat template."""
    system = fields.system()
    request = read_request(fields)
    if _goes_in_template(fields, request):
        fields.became_chat = True
        context = request.as_messages()
        if not trains_history:
            context = [untrained(message) for message in context]
        return conversation(fields, system, [*context, {"role": "assistant", "content": answer}])
    prompt = request.prompt
    if fields.format == "alpaca":
        prompt = request.as_alpaca_prompt()
    return Pair(after_system(system or fields.settings.system, prompt), answer)


def after_system(system: str | None, prompt: str) -> str:
    """Returns a plain prompt with the system prompt before it."""
    if not system:
        return prompt
    return f"{system}\n\n{prompt}"


def _goes_in_template(fields: Fields, request: Request) -> bool:
    if fields.settings.format == "chat":
        return True
    is_in_template = fields.settings.is_in_template
    prompt = request.prompt + request.input
    if is_in_template is None or not prompt.strip():  # a row with no prompt asks nothing, so it is no chat
        return False
    return not is_in_template(prompt)


def conversation(
    fields: Fields, system: str | None, messages: list[Message], tools: list[dict[str, Any]] | None = None
) -> Conversation:
    """Returns the messages with the row's `system` prompt, or else the spec's, and with the row's tools."""
    has_system_turn = any(message["role"] == "system" for message in messages)
    if not system and not has_system_turn:
        system = fields.settings.system
    if system:
        opening = {"role": "system", "content": system}
        is_there = bool(messages) and messages[0] in (opening, untrained(opening))
        if not is_there:
            messages = [opening, *messages]
    tools = tools or fields.tools()
    name_results(messages)
    drop_unknown_nulls(messages, tools)
    return Conversation(messages, tools or None)


def continued_messages(fields: Fields) -> list[Message]:
    """Returns the messages of a prompt that is a list of turns, none of them trained on, and of its completion."""
    context = [untrained(message) for message in fields.read_messages(fields.get("prompt"), "prompt")]
    completion = fields.get("completion")
    if not isinstance(completion, list | dict):
        return [*context, {"role": "assistant", "content": fields.text("completion")}]
    turns = listed(completion)
    if turns and not any(isinstance(turn, dict) for turn in turns):
        raise fields.row.error("the prompt and the completion are lists of texts. Write each pair as its own row.")
    return context + fields.read_messages(turns, "completion")
