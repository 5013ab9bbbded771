"""Renders a conversation as what the model is asked, and what it should write, at each of its turns.

The prompt is the template's own for the messages so far, just as at inference. The answer is what the template adds
when that turn is the last, up to its stop token. No mask is searched for in a text: each is checked instead.
"""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sweeper.data.chat import fitting, stand_ins
from sweeper.data.chat.contents import Message
from sweeper.data.chat.dialect import Dialect
from sweeper.data.chat.fitting import TakeNote
from sweeper.data.chat.reasoning import THINK
from sweeper.data.chat.stand_ins import Shape, mark, shapes_of
from sweeper.data.chat.templates import Unrenderable
from sweeper.data.chat.tools import call_as_json
from sweeper.data.rows.examples import Conversation

Tools = list[Any] | None

_OTHER_TEMPLATE = "Change the row, or set model.chat_template to one that has a place for it."


class ThinkingOff(Unrenderable):
    """A row has reasoning, but the template's `switch` for it is off."""

    def __init__(self, switch: str) -> None:
        super().__init__(
            f"this row has reasoning, which the chat template cannot render while {switch} is off: its prompt then "
            f"closes the reasoning before the answer begins. Write under model: chat_template_args: {{{switch}: true}}"
        )
        self.switch = switch


@dataclass(frozen=True)
class Turn:
    """Holds one assistant turn that carries loss, as text."""

    prompt: str
    answer: str  # ends with `stop`
    stop: str
    rest: str  # what the template prints after the last answer
    first_new_text: str  # the words of the first message since the answer before
    is_asked: bool  # false for a greeting that no user's turn comes before
    row_text: str  # the answer's text as the row has it, without the template's


@dataclass(frozen=True)
class _Exchange:
    prompt: str
    answer: str  # with its stop token
    rest: str  # what the template prints after that


class ChatRenderer:
    """Renders conversations with one tokenizer's template, and refuses those of which it would lose something."""

    def __init__(self, tokenizer: Any) -> None:
        self.dialect = Dialect(tokenizer)
        self.template = self.dialect.template
        self.block = self.dialect.reasoning.block
        # An empty reasoning block, or a part of one: templates differ in how much of it they print, and when.
        opener = re.escape(self.block.opener)
        closer = re.escape(self.block.closer)
        self._empty_block = re.compile(rf"\s*(?:{opener}\s*)?(?:{closer}\s*)?")
        self._fault_of_shapes = functools.lru_cache(maxsize=4096)(self._find_fault)

    def turns(self, conversation: Conversation, note: TakeNote) -> Iterator[Turn]:
        """Yields a turn for each of the assistant's messages that carries loss."""
        messages = fitting.fit(conversation, self.dialect, note)
        tools = conversation.tools
        trained = [index for index, message in enumerate(messages) if fitting.is_trained(message)]
        first_new = 0  # the first message since the answer before
        for index in trained:
            context = self.context_of(messages[: index + 1], tools, note)
            exchange = self._exchange(context, messages[index], tools)
            rest = ""
            if index == trained[-1]:
                rest = self._rest_after(exchange, context, messages[index:], tools)
            first_new_text = ""
            if first_new < index:
                first_new_text = (messages[first_new]["content"] or "").strip()
            yield Turn(
                prompt=exchange.prompt,
                answer=exchange.answer,
                stop=self._stop_of(exchange.answer),
                rest=rest,
                first_new_text=first_new_text,
                is_asked=any(earlier["role"] == "user" for earlier in context),
                row_text=_row_text(messages[index]),
            )
            first_new = index + 1

    def prompt_for(self, conversation: Conversation) -> str:
        """Returns the prompt for the conversation's last message, which is the assistant's."""

        def no_note(what: str) -> None: ...

        messages = fitting.fit(conversation, self.dialect, no_note)
        return self._prompt(self.context_of(messages, conversation.tools, no_note), conversation.tools)

    def words_of(self, text: str) -> str:
        """Returns an answer without the reasoning that it begins with."""
        return self.block.split(THINK.split(text)[1])[1]

    def _stop_of(self, answer: str) -> str:
        return next(stop for stop in self.dialect.stops if answer.endswith(stop))

    def _rest_after(self, exchange: _Exchange, context: list[Message], remaining: list[Message], tools: Tools) -> str:
        """Returns what the template prints after the last trained answer, which is the first of `remaining`."""
        if len(remaining) > 1:
            whole = self.template.try_render([*context, *remaining], tools)
            so_far = exchange.prompt + exchange.answer
            if whole.startswith(so_far):
                return whole[len(so_far) :]
        return exchange.rest

    def context_of(self, messages: list[Message], tools: Tools, note: TakeNote) -> list[Message]:
        """Returns all but the last message, arranged so that the template loses nothing.

        Some templates take no system prompt, or only one at the start.
        """
        fault = self._fault_in(messages, tools)
        if fault is None:
            return messages[:-1]
        for kept in (1, 0):
            moved = [*messages[:kept], *fitting.without_system(messages[kept:])]
            if moved != messages and self._fault_in(moved, tools) is None:
                note("system prompts were put before the next user turn: the chat template has no place for them")
                return moved[:-1]
        raise self._fault_in(fitting.without_system(messages), tools) or fault

    def _fault_in(self, messages: list[Message], tools: Tools) -> Unrenderable | None:
        """Returns why the template cannot print these messages, if it cannot. Their shapes decide that."""
        return self._fault_of_shapes(shapes_of(messages), bool(tools))

    def _find_fault(self, shapes: tuple[Shape, ...], has_tools: bool) -> Unrenderable | None:
        """Renders a conversation of this shape with a mark for each text, and looks where each mark went."""
        *context, last = [stand_ins.of_shape(shape, index) for index, shape in enumerate(shapes)]
        try:
            exchange = self._exchange(context, last, stand_ins.TOOLS if has_tools else None)
            _check_context(context, exchange)
            for what, text in stand_ins.marks_in(last).items():
                count = exchange.answer.count(text)
                if count != 1:
                    raise _not_once(what, turn=len(shapes), count=count)
        except Unrenderable as error:
            return error.with_traceback(None)
        return None

    def _exchange(self, context: list[Message], message: Message, tools: Tools) -> _Exchange:
        """Renders the prompt for one assistant's message, and that message as its answer."""
        prompt = self._prompt(context, tools)
        head = prompt
        full = self.template.render([*context, message], tools)
        if not full.startswith(head):  # it may have rewritten the earlier turns
            head, full = self._from_last_message(context, message, tools)
        answer = full[len(head) :]
        if not (full.startswith(head) and self._is_whole(head, answer, message)):
            answer = self._with_reasoning_put_back(context, message, tools)
        answer, rest = self._cut_at_stop(answer, message)
        reasoning, words = self._reasoning_and_words(message)
        for what, text in (("the reasoning", reasoning), ("the text", words)):
            if not _shows(answer, text):
                raise _not_once(what, turn=len(context) + 1, count=0)
        return _Exchange(prompt, answer, rest)

    def _prompt(self, context: list[Message], tools: Tools) -> str:
        if context:
            return self.template.render(context, tools, prompt=True)
        greeting = self.template.render([{"role": "assistant", "content": mark("")}], tools)
        return greeting.partition(mark(""))[0]

    def _from_last_message(self, context: list[Message], message: Message, tools: Tools) -> tuple[str, str]:
        """Returns the prompt and the whole text, each from where the last message before the answer ends."""
        end = mark("end")
        if context:
            context = [*context[:-1], context[-1] | {"content": end}]
        prompt = self._prompt(context, tools)
        full = self.template.render([*context, message], tools)
        return prompt.split(end, 1)[-1], full.split(end, 1)[-1]

    def _cut_at_stop(self, answer: str, message: Message) -> tuple[str, str]:
        """Returns the answer up to the template's stop token, which is added if need be, and what follows that."""
        any_stop = self.dialect.any_stop
        texts = [message["content"] or "", message.get("reasoning_content", ""), str(message.get("tool_calls", ""))]
        stops_in_row = sum(len(any_stop.findall(text)) for text in texts)
        stops = list(any_stop.finditer(answer))
        if len(stops) > stops_in_row:
            end = stops[stops_in_row].end()
            return answer[:end], answer[end:]
        if "tool_calls" in message:
            return answer.rstrip() + self.dialect.ends.call_ending, ""
        return answer.rstrip() + self.dialect.ends.ending, ""

    def _reasoning_and_words(self, message: Message) -> tuple[str | None, str]:
        """Returns a turn's reasoning, wherever it stands, and its other words."""
        content = message["content"] or ""
        if message.get("reasoning_content"):
            return message["reasoning_content"].strip(), content
        return self.block.split(content, may_be_open=self.dialect.reasoning.has_place)

    def _is_whole(self, head: str, answer: str, message: Message) -> bool:
        """Returns whether the answer has all of the turn, and a reasoning block that suits what the prompt began."""
        reasoning, words = self._reasoning_and_words(message)
        closers = answer.count(self.block.closer)
        if head.rstrip().endswith(self.block.closer) and reasoning is not None:
            return False
        if head.rstrip().endswith(self.block.opener) and not closers:
            return False
        if closers > 1 + words.count(self.block.closer):
            return False
        return _shows(answer, reasoning) and _shows(answer, words)

    def _with_reasoning_put_back(self, context: list[Message], message: Message, tools: Tools) -> str:
        """Returns the answer for a template that cuts reasoning out, or prompts with a block that it does not print."""
        block = self.block
        reasoning, words = self._reasoning_and_words(message)
        begun, body = self._render_without_reasoning(context, message, words, tools)
        empty_block = next(self._empty_block.finditer(body))[0]
        body = body[len(empty_block) :]
        if block.closer in begun:
            if reasoning and self.dialect.reasoning.switch_to_set:
                raise ThinkingOff(self.dialect.reasoning.switch_to_set)
            if reasoning:
                raise Unrenderable(
                    f"the chat template cannot render the reasoning of turn {len(context) + 1}: its prompt ends with "
                    f"{begun.strip()!r}, which closes the reasoning before the answer begins. {_OTHER_TEMPLATE}"
                )
            return body
        is_open = begun.rstrip().endswith(block.opener)
        if reasoning is not None:
            closed = reasoning + block.end + body
            return closed if is_open else block.start + closed
        if not is_open:
            return body
        if block.closer in empty_block:  # close the block as the template does
            return empty_block[empty_block.index(block.closer) :] + body
        return block.end + body

    def _render_without_reasoning(
        self, context: list[Message], message: Message, words: str, tools: Tools
    ) -> tuple[str, str]:
        """Returns what follows the turn's header: in the prompt, and in the turn when it has only its `words`."""
        bare = {name: value for name, value in message.items() if name != "reasoning_content"}
        if bare["content"]:
            bare["content"] = words
        head, full = self._from_last_message(context, bare, tools)
        header = head.rstrip().removesuffix(self.block.closer).rstrip().removesuffix(self.block.opener).rstrip()
        if not full.startswith(header):
            any_mark = re.compile(mark(r"\w*?"))
            asked = any_mark.sub("...", head)[-80:]
            printed = any_mark.sub("...", full)[:100]
            raise Unrenderable(
                f"the chat template asks for turn {len(context) + 1} with {asked!r}, but then prints it as "
                f"{printed!r}. Set model.chat_template to one whose prompt is the start of the turn."
            )
        return head[len(header) :], full[len(header) :]


def _check_context(context: list[Message], exchange: _Exchange) -> None:
    """Refuses a template that prints a stand-in message inside the answer, or leaves a new one out of the prompt."""
    answers = [index for index, message in enumerate(context) if message["role"] == "assistant"]
    for index, message in enumerate(context):
        what = f"turn {index + 1}, from the {message['role']}"
        if mark(index) in exchange.answer:
            raise Unrenderable(f"the chat template prints {what}, inside an answer. Set model.chat_template.")
        is_new = not answers or index > answers[-1]
        must_show = message["content"] and (is_new or message["role"] == "system")
        if must_show and mark(index) not in exchange.prompt:
            raise Unrenderable(f"the chat template leaves out {what}. {_OTHER_TEMPLATE}")


def _row_text(message: Message) -> str:
    calls = map(call_as_json, message.get("tool_calls", ()))
    return "".join([message.get("reasoning_content", ""), message["content"] or "", *calls])


def _shows(answer: str, text: str | None) -> bool:
    """Returns whether the answer holds the text. A template may escape it as JSON, or change its white space."""
    text = (text or "").strip()
    if text in answer:
        return True
    forms = [text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1]]
    return any("".join(form.split()) in "".join(answer.split()) for form in forms)


def _not_once(what: str, turn: int, count: int) -> Unrenderable:
    does = "repeats" if count else "leaves out or cuts"
    return Unrenderable(f"the chat template {does} {what} of turn {turn}. {_OTHER_TEMPLATE}")
