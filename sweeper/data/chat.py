"""Renders a conversation with any chat template, and finds the assistant's words in the result."""

import datetime
import json
from collections import Counter
from typing import Any

import jinja2

from sweeper.data.conversations import Message
from sweeper.data.layouts import Conversation

Span = tuple[int, int]

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
# Unicode reserves these for a program's internal use, so real text does not hold them.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
# Some templates print today's date, which would change the tokens, and so the study, overnight.
_FIXED_DATE = datetime.date(2025, 1, 1)


class Unrenderable(Exception):
    pass


class ChatRenderer:
    def __init__(self, tokenizer: Any, notes: Counter[str]) -> None:
        self.tokenizer = tokenizer
        self.notes = notes
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        user, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": _CLOSE}
        tail = self.render([user, answer]).rpartition(_CLOSE)[2]
        tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        ends = [(tail.find(token), -len(token), token) for token in tokens if token in tail]
        self.end_token = min(ends)[2] if ends else None
        self.closing = tail[: tail.find(self.end_token) + len(self.end_token)] if self.end_token else ""
        self.keeps_system = self.shows([{"role": "system", "content": _OPEN}, user, answer])
        call = {"id": "123456789", "type": "function", "function": {"name": _OPEN, "arguments": {}}}
        self.keeps_calls = self.shows([user, {"role": "assistant", "content": "", "tool_calls": [call]}])
        self.keeps_results = self.shows([user, answer, {"role": "tool", "content": _OPEN, "tool_call_id": "123456789"}])

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages,
                    tools=tools,
                    tokenize=False,
                    add_generation_prompt=prompt,
                    strftime_now=_FIXED_DATE.strftime,
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise Unrenderable(f"the chat template rejects this conversation: {error}") from None

    def shows(self, messages: list[Message]) -> bool:
        try:
            return _OPEN in self.render(messages)
        except Unrenderable:
            return False

    def text_and_spans(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The rendered text, and where each trained assistant turn lies in it, with its end token."""
        messages, tools = self.fitted(conversation.messages), conversation.tools
        trained = [index for index, message in enumerate(messages) if _is_trained(message)]
        if not trained:
            return "", []
        text = self.render(messages, tools)
        for message in messages:
            if message["role"] == "system" and message["content"].strip() not in text:
                if json.dumps(message["content"].strip(), ensure_ascii=False)[1:-1] in text:
                    continue
                messages = self.without_system(messages)  # some templates keep it only in some positions
                return self.text_and_spans(Conversation(messages, tools))
        if tools and text == self.render(messages):
            self.notes["conversations list tools that the chat template does not print"] += 1
        spans = self.marked_spans(messages, tools, trained, text) or self.prefix_spans(messages, tools, trained, text)
        if self.end_token is None and trained[-1] == len(messages) - 1:
            text = text[: spans[-1][1]] + text[spans[-1][1] :].rstrip() + self.tokenizer.eos_token
            spans[-1] = (spans[-1][0], len(text))
        return text, spans

    def fitted(self, messages: list[Message]) -> list[Message]:
        """Moves what the template would drop or reject into turns that it prints."""
        if not self.keeps_system and any(message["role"] == "system" for message in messages):
            messages = self.without_system(messages)
        fitted = []
        for message in messages:
            if message.get("tool_calls") and not self.keeps_calls:
                self.notes["tool calls were written as JSON: the chat template has no place for them"] += 1
                calls = [
                    call.get("function", call) if isinstance(call, dict) else call for call in message["tool_calls"]
                ]
                lines = [message["content"], *(json.dumps(call, ensure_ascii=False) for call in calls)]
                message = {name: value for name, value in message.items() if name != "tool_calls"}
                message["content"] = "\n".join(filter(None, lines))
            elif message["role"] == "tool" and not self.keeps_results:
                self.notes["tool results became user turns: the chat template has no place for them"] += 1
                message = {"role": "user", "content": message["content"]}
            fitted.append(message)
        return fitted

    def without_system(self, messages: list[Message]) -> list[Message]:
        self.notes["system prompts were put before the next user turn: the chat template has no place for them"] += 1
        merged: list[Message] = []
        pending: list[str] = []
        for message in messages:
            if message["role"] == "system":
                pending.append(message["content"])
            elif message["role"] == "user":
                merged.append(message | {"content": "\n\n".join([*pending, message["content"]])})
                pending = []
            else:
                merged += [{"role": "user", "content": "\n\n".join(pending)}, message] if pending else [message]
                pending = []
        return merged

    def marked_spans(self, messages: list[Message], tools: Any, trained: list[int], text: str) -> list[Span] | None:
        """Renders again with marks around each answer. Works unless the template rewrites the answers."""
        marked = list(messages)
        for index in trained:
            content = messages[index]["content"]
            if messages[index].get("tool_calls"):
                return None
            core = content.strip()  # the marks go inside any white space that the template may trim
            marked[index] = messages[index] | {"content": content.replace(core, _OPEN + core + _CLOSE, 1)}
        pieces = self.render(marked, tools).replace(_CLOSE, _OPEN).split(_OPEN)
        if len(pieces) != 2 * len(trained) + 1 or "".join(pieces) != text:
            return None
        spans, position = [], 0
        for index, before, answer in zip(trained, pieces[0::2], pieces[1::2], strict=False):
            content = messages[index]["content"]
            start, position = position + len(before), position + len(before) + len(answer)
            lead, trail = content.split(answer, 1) if answer in content else ("", "")
            end = position + len(trail) if text.startswith(trail + self.closing, position) else position
            if text.startswith(self.closing, end):
                end += len(self.closing)
            spans.append((start - len(lead) if before.endswith(lead) else start, end))
        return spans

    def prefix_spans(self, messages: list[Message], tools: Any, trained: list[int], text: str) -> list[Span]:
        """Each answer starts where the template would ask the model to speak, and runs to the end token."""
        spans = []
        for index in trained:
            before = self.render(messages[:index], tools, prompt=True)
            upto = self.render(messages[: index + 1], tools).rstrip()
            if not text.startswith(before):
                raise Unrenderable(
                    f"cannot tell where turn {index + 1} lies: the chat template rewrites earlier turns. "
                    "Set model.chat_template to one that does not."
                )
            if text.startswith(upto):
                end = len(upto)
            elif self.end_token and (found := text.find(self.end_token, len(before))) >= 0:
                end = found + len(self.end_token)
            else:
                raise Unrenderable(f"cannot tell where turn {index + 1} ends. Set model.chat_template.")
            spans.append((len(before), end))
        return spans


def _is_trained(message: Message) -> bool:
    has_words = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(has_words) and not message.get("untrained")
