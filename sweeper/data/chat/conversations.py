"""Converts conversations as people publish them to one list of messages, in the form that chat templates take.

A message has `role` and `content`, and may have `reasoning_content`, `tool_calls`, `name`, `tool_call_id` and
`untrained`. Only one with calls has a `content` of None.
"""

from collections.abc import Callable
from typing import Any

from sweeper.data.chat.contents import CALL_KEYS, ID_KEYS, REASONING_KEYS, Contents, Message
from sweeper.data.chat.tools import by_key, first_of, plain_key
from sweeper.data.rows import cells
from sweeper.data.rows.row import SPEAKER_KEYS, Missing, Row, as_switch, as_text, column_key, is_blank
from sweeper.errors import suggest

# `call` is an assistant's turn that holds nothing but a tool call.
_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant",
    "ai": "assistant", "bing": "assistant", "bard": "assistant",
    "function_call": "call", "tool_call": "call",
    "tool": "tool", "function": "tool", "observation": "tool", "function_response": "tool", "ipython": "tool",
    "tool_response": "tool", "tool_result": "tool", "function_call_output": "tool",
}  # fmt: skip
# Keys are as `plain_key` spells them.
_CONTENT_KEYS = ("content", "value", "text", "parts", "output", "refusal")
_LOSS_KEYS = ("weight", "train", "training", "trainable", "loss", "lossweight", "lossmask", "steplossmask", "masked")


def as_list(value: Any, row: Row, field: str) -> list[Any]:
    """Returns a cell's list, also when a table holds it as JSON or as Python wrote it."""
    if isinstance(value, str) and value.strip():
        value = cells.parsed(value)
    if is_blank(value):
        return []
    if not isinstance(value, list):
        raise row.error(f"{field} must be a list, not {str(value)[:40]!r}.")
    return value


def untrained(message: Message) -> Message:
    """Returns a copy of the message that carries no loss."""
    return message | {"untrained": True}


def read_conversation(value: Any, row: Row, field: str, unread: Callable[[str], None]) -> list[Message]:
    """Returns the messages of a cell. `unread` is told of each key that means nothing here."""
    messages: list[Message] = []
    for index, turn in enumerate(as_list(value, row, field)):
        if not isinstance(turn, dict):  # in a list of bare texts, the speakers alternate
            role = "assistant" if index % 2 else "user"
            turn = {"role": role, "content": turn}
        for message in _TurnReader(turn, row, f"{field}[{index}]", unread).read():
            if messages and _continues(messages[-1], message):
                messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            else:
                messages.append(message)
    return messages


def _continues(last: Message, message: Message) -> bool:
    """Returns whether `message` only adds calls to the assistant's turn before it: one turn, listed as two."""
    has_only_calls = message.keys() == {"role", "content", "tool_calls"} and not message["content"]
    return has_only_calls and last["role"] == "assistant" and "untrained" not in last


def read_system(value: Any, row: Row, field: str, unread: Callable[[str], None]) -> str:
    """Returns a system prompt from its text, or from the parts that Gemini, Bedrock and Anthropic rows hold it in."""
    turn = value if isinstance(value, dict) else {"content": value or ""}
    messages = _TurnReader(turn | {"role": "system"}, row, field, unread).read()
    return str(messages[0]["content"])


class _TurnReader:
    """Reads one entry of a conversation. It may make several messages: some vendors put results in a user's turn."""

    def __init__(self, turn: dict[str, Any], row: Row, field: str, unread: Callable[[str], None]) -> None:
        self.turn = turn
        self.row = row
        self.field = field
        self.unread = unread
        self.keys = by_key(turn)
        self.role = self._find_role()
        self.is_call = self.role == "call"
        if self.is_call:
            self.role = "assistant"
        self.content_key = next((name for name in _CONTENT_KEYS if not is_blank(self.keys.get(name))), "content")
        self.used_keys = {*SPEAKER_KEYS, *ID_KEYS, "name", "type", self.content_key}
        self.contents = Contents(row, field, unread)

    def read(self) -> list[Message]:
        self._read_content()
        if self.role == "assistant":
            self._read_calls_beside_content()
            self._read_reasoning_beside_content()
        self._check_contents()
        is_trained = self._read_loss_switches()
        for name, value in self.turn.items():
            if plain_key(name) not in self.used_keys and not is_blank(value):
                self.unread(str(name))
        message = self._message(is_trained)
        results = self.contents.results
        if results and not message["content"] and not self.contents.calls:  # the turn only wraps them
            return results
        return [*results, message]

    def _find_role(self) -> str:
        speaker = next((self.keys[name] for name in SPEAKER_KEYS if self.keys.get(name)), None)
        kind = self.keys.get("type")
        if speaker is None and column_key(str(kind)) in _ROLES:  # as in OpenAI's Responses, and LangChain
            speaker = kind
        if speaker is None:
            raise self.row.error(f"{self.field} has no role. Each turn needs role and content, or from and value.")
        role = _ROLES.get(column_key(str(speaker)))
        if role is None:
            raise self.row.error(f"{self.field} has the unknown role {speaker!r}. {suggest(str(speaker), _ROLES)}")
        return role

    def _read_content(self) -> None:
        if self.is_call:
            self.contents.add_call_turn(self.keys.get(self.content_key, self.turn))
            self.used_keys |= {"arguments", "id"}
        elif self.role == "tool":
            self.contents.add_result_text(self.keys.get(self.content_key, ""))
        else:
            self.contents.add_parts(self.keys.get(self.content_key, []))

    def _read_calls_beside_content(self) -> None:
        for name in CALL_KEYS:
            calls = self.keys.get(name)
            if is_blank(calls):
                continue
            if name == "toolcalls":
                calls = as_list(calls, self.row, f"{self.field}.tool_calls")
            self.contents.add_calls(calls)
            self.used_keys.add(name)

    def _read_reasoning_beside_content(self) -> None:
        """Takes the first key that holds reasoning. Another counts as read only if it says the same."""
        thoughts = self.contents.thoughts
        is_first = True
        for name in REASONING_KEYS:
            text = self.keys.get(name)
            if not isinstance(text, str) or not text.strip():
                continue
            if is_first and text not in thoughts:
                thoughts.append(text)
            if text in thoughts:
                self.used_keys.add(name)
            is_first = False

    def _check_contents(self) -> None:
        if self.contents.calls or self.contents.thoughts:
            if self.role != "assistant":
                raise self.row.error(f"{self.field} is a {self.role} turn, but holds reasoning or a tool call.")
        elif not any(plain_key(name) in _CONTENT_KEYS for name in self.turn):
            raise self.row.error(f"{self.field} has no content.")

    def _read_loss_switches(self) -> bool:
        """Returns False for an assistant's turn that a key such as `weight: 0` keeps out of the loss."""
        is_trained = True
        for name in self.keys.keys() & _LOSS_KEYS:
            switch = as_switch(self.keys[name])
            if switch is None:  # a weight of 0.5 is no switch, and stays unread
                continue
            carries_loss = not switch if name == "masked" else switch
            if self.role == "assistant":
                is_trained = is_trained and carries_loss
                self.used_keys.add(name)
            elif not carries_loss:  # a wish to train on another's turn is not obeyed, so it stays unread
                self.used_keys.add(name)
        return is_trained

    def _message(self, is_trained: bool) -> Message:
        message: Message = {"role": self.role, "content": self._text()}
        reasoning = "\n\n".join(self.contents.thoughts)
        if reasoning:
            message["reasoning_content"] = reasoning
        if self.contents.calls:
            message["tool_calls"] = self.contents.calls
        name = as_text(self.keys.get("name"))
        if name and not self.is_call:  # there, it is the function's name
            message["name"] = name
        call_id = as_text(first_of(self.keys, *ID_KEYS))
        if call_id and self.role == "tool":
            message["tool_call_id"] = call_id
        if not is_trained:
            message["untrained"] = True
        return message

    def _text(self) -> str | None:
        """Returns the message's content: None beside calls if the turn has none, and `Missing` for a user's null."""
        if self.contents.calls and not self.contents.texts and self.content_key not in self.keys:
            return None
        text = "".join(self.contents.texts)
        is_written = any(isinstance(self.keys.get(name), str) for name in _CONTENT_KEYS)
        if self.role == "user" and not text and not is_written:
            return Missing()
        return text
