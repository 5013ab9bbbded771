"""A conversation to what the model is asked, and what it should write, at each of its turns.

The prompt is the template's own for the messages so far, just as at inference. The answer is what the template adds
when that turn is the last, up to its stop token. No mask is searched for in a text: each is checked instead.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sweeper.data.chat.conversations import Message
from sweeper.data.chat.dialect import STAND_IN_TOOLS, THINK, Dialect, mark, stand_in_call
from sweeper.data.chat.templates import Unrenderable
from sweeper.data.rows.examples import Conversation

_OTHER_TEMPLATE = "Change the row, or set model.chat_template to one that has a place for it."
# A message without its words: its role, its content (None, empty or not), whether it reasons, and how many calls.
_Shape = tuple[str, bool | None, bool, int]


class ThinkingOff(Unrenderable):
    def __init__(self, switch: str) -> None:
        super().__init__(
            "this row has reasoning, but the chat template asks for answers without it. "
            f"Write under model: chat_template_args: {{{switch}: true}}"
        )
        self.switch = switch


@dataclass(frozen=True)
class Turn:
    prompt: str
    answer: str  # ends with `stop`
    stop: str
    rest: str  # what the template prints after the last answer
    heard: str  # the words of the first message since the answer before
    is_asked: bool  # false for a greeting that no user's turn comes before
    said: str  # the answer's text as the row has it, without the template's


class ChatRenderer:
    def __init__(self, tokenizer: Any) -> None:
        self.dialect = dialect = Dialect(tokenizer)
        # An empty reasoning block, or a part of one: templates differ in how much of it they print, and when.
        self.scaffold = re.compile(rf"\s*(?:{re.escape(dialect.opener)}\s*)?(?:{re.escape(dialect.closer)}\s*)?")
        self.fault_in = functools.lru_cache(maxsize=4096)(self._fault_in)

    def turns(self, conversation: Conversation, note: Callable[[str], None]) -> Iterator[Turn]:
        """One for each assistant turn that carries loss."""
        messages, tools = self.fitted(conversation, note), conversation.tools
        trained = [index for index, message in enumerate(messages) if _is_trained(message)]
        for before, index in zip([-1, *trained], trained, strict=False):
            context, message = self.with_system_placed(messages[: index + 1], tools, note), messages[index]
            prompt, answer, rest = self.ask_and_answer(context, message, tools)
            if index < len(messages) - 1 and index == trained[-1]:
                whole = self.dialect.tried([*context, *messages[index:]], tools)
                rest = whole[len(prompt + answer) :] if whole.startswith(prompt + answer) else rest
            stop = next(stop for stop in self.dialect.stops if answer.endswith(stop))
            heard = (messages[before + 1]["content"] or "").strip() if before + 1 < index else ""
            is_asked = any(earlier["role"] == "user" for earlier in context)
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
            said = "".join([message.get("reasoning_content", ""), message["content"] or "", *calls])
            yield Turn(prompt, answer, stop, rest if index == trained[-1] else "", heard, is_asked, said)

    def fitted(self, conversation: Conversation, note: Callable[[str], None]) -> list[Message]:
        """Moves what the template has no place for into turns that it prints."""
        dialect, fitted, after_result = self.dialect, list[Message](), False
        if conversation.tools and not dialect.keeps_tools:
            note("conversations list tools that the chat template does not print")
        for message in conversation.messages:
            is_result = message["role"] == "tool" and not dialect.keeps_results
            if "name" in message and message["role"] != "tool" and not dialect.keeps_names:
                note("conversations have a message with the key name, which the chat template does not print")
            if is_result:
                note("conversations had their tool results made user turns: the chat template has no place for them")
                earlier = [fitted.pop()["content"]] if after_result else []
                message = {"role": "user", "content": "\n".join([*earlier, message["content"]])}
            elif message["role"] == "assistant":
                message = self.fitted_answer(message, note)
            fitted.append(message)
            after_result = is_result
        return fitted

    def fitted_answer(self, message: Message, note: Callable[[str], None]) -> Message:
        dialect, content = self.dialect, message["content"]
        while content and content.rstrip().endswith(dialect.stops):
            note("conversations have an answer that ends with its own stop token, which is trained once")
            content = content.rstrip()
            content = content.removesuffix(next(filter(content.endswith, dialect.stops)))
        message = message | {"content": content}
        inline, rest = _split_inline(content or "", THINK)
        if inline is not None and (dialect.wants_reasoning_field or "reasoning_content" in message):
            thoughts = dict.fromkeys(filter(None, [message.get("reasoning_content", "").strip(), inline]))
            message |= {"content": rest, "reasoning_content": "\n\n".join(thoughts)}
        if message.get("reasoning_content") and not dialect.has_reasoning and _is_trained(message):
            note("conversations had their reasoning put in <think> tags: the chat template has no place for it")
        if message.get("tool_calls") and not dialect.keeps_calls:
            note("conversations had their tool calls written as JSON: the chat template has no place for them")
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls"))
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        return message

    def with_system_placed(self, messages: list[Message], tools: Any, note: Callable[[str], None]) -> list[Message]:
        """All but the last message, arranged so that the template loses nothing: some take no system prompt, or one."""
        if (fault := self.fault_in(_shapes(messages), bool(tools))) is None:
            return messages[:-1]
        for kept in (1, 0):
            moved = [*messages[:kept], *_without_system(messages[kept:])]
            if moved != messages and self.fault_in(_shapes(moved), bool(tools)) is None:
                note("system prompts were put before the next user turn: the chat template has no place for them")
                return moved[:-1]
        raise self.fault_in(_shapes(_without_system(messages)), bool(tools)) or fault

    def _fault_in(self, shapes: tuple[_Shape, ...], has_tools: bool) -> Unrenderable | None:
        """Renders a conversation of this shape with a mark for each text, and looks where each mark went."""
        messages = [_stand_in(index, shape) for index, shape in enumerate(shapes)]
        try:
            prompt, answer, _ = self.ask_and_answer(messages[:-1], messages[-1], STAND_IN_TOOLS if has_tools else None)
        except Unrenderable as error:
            return error.with_traceback(None)
        heard_from = max((index for index, shape in enumerate(shapes[:-1]) if shape[0] == "assistant"), default=-1)
        for index, message in enumerate(messages[:-1]):
            what = f"turn {index + 1}, from the {message['role']}"
            if mark(index) in answer:
                return Unrenderable(f"the chat template prints {what}, inside an answer. Set model.chat_template.")
            is_new = index > heard_from or message["role"] == "system"
            if is_new and message["content"] and mark(index) not in prompt:
                return Unrenderable(f"the chat template leaves out {what}. {_OTHER_TEMPLATE}")
        for what, text in _parts(messages[-1]).items():
            if (count := answer.count(text)) != 1:
                return _not_once(what, len(messages), count)
        return None

    def ask_and_answer(self, context: list[Message], message: Message, tools: Any) -> tuple[str, str, str]:
        """The prompt, the answer with its stop token, and what the template prints after that."""
        dialect = self.dialect
        prompt = head = self.prompt_for(context, tools)
        full = dialect.render([*context, message], tools)
        if not full.startswith(head):  # it may have rewritten the earlier turns
            head, full = self.ends_of(context, message, tools)
        answer = full[len(head) :]
        if not (full.startswith(head) and self.is_whole(head, answer, message)):
            answer = self.with_own_reasoning(context, message, tools)
        texts = [message["content"] or "", message.get("reasoning_content", ""), str(message.get("tool_calls", ""))]
        own = sum(len(dialect.any_stop.findall(text)) for text in texts)
        if ends := [found.end() for found in dialect.any_stop.finditer(answer)][own:]:
            answer, rest = answer[: ends[0]], answer[ends[0] :]
        else:
            answer, rest = answer.rstrip() + (dialect.call_ending if "tool_calls" in message else dialect.ending), ""
        reasoning, words = self.split(message)
        for what, text in (("reasoning", reasoning), ("text", words)):
            if not _shows(answer, text):
                raise _not_once(f"the {what}", len(context) + 1, 0)
        return prompt, answer, rest

    def prompt_for(self, context: list[Message], tools: Any) -> str:
        if context:
            return self.dialect.render(context, tools, prompt=True)
        return self.dialect.render([{"role": "assistant", "content": mark("")}], tools).partition(mark(""))[0]

    def ends_of(self, context: list[Message], message: Message, tools: Any) -> tuple[str, str]:
        """The prompt and the whole text, each from where the last message before the answer ends."""
        marked = [*context[:-1], *(last | {"content": mark("end")} for last in context[-1:])]
        texts = self.prompt_for(marked, tools), self.dialect.render([*marked, message], tools)
        return texts[0].split(mark("end"), 1)[-1], texts[1].split(mark("end"), 1)[-1]

    def split(self, message: Message) -> tuple[str | None, str]:
        """A turn's reasoning, wherever it stands, and its other words."""
        content = message["content"] or ""
        if message.get("reasoning_content"):
            return message["reasoning_content"].strip(), content
        return _split_inline(content, self.dialect.block, opened=self.dialect.has_reasoning)

    def is_whole(self, head: str, answer: str, message: Message) -> bool:
        """Whether the answer has all of the turn, and a reasoning block that suits what the prompt began."""
        opener, closer = self.dialect.opener, self.dialect.closer
        (reasoning, words), closers = self.split(message), answer.count(closer)
        if head.rstrip().endswith(closer) and reasoning is not None:
            return False
        if (head.rstrip().endswith(opener) and not closers) or closers > 1 + words.count(closer):
            return False
        return _shows(answer, reasoning) and _shows(answer, words)

    def with_own_reasoning(self, context: list[Message], message: Message, tools: Any) -> str:
        """The answer, for a template that cuts reasoning out, or prompts with a block that it does not print."""
        dialect, (reasoning, words) = self.dialect, self.split(message)
        bare = {name: value for name, value in message.items() if name != "reasoning_content"}
        head, full = self.ends_of(context, bare | {"content": message["content"] and words}, tools)
        header = head.rstrip().removesuffix(dialect.closer).rstrip().removesuffix(dialect.opener).rstrip()
        if not full.startswith(header):
            head, full = (re.sub(mark(r"\w*?"), "...", text) for text in (head, full))
            raise Unrenderable(
                f"the chat template asks for turn {len(context) + 1} with {head[-80:]!r}, but then prints it as "
                f"{full[:100]!r}. Set model.chat_template to one whose prompt is the start of the turn."
            )
        begun, body = head[len(header) :], full[len(header) :]
        printed = next(self.scaffold.finditer(body))[0]
        body, is_open = body[len(printed) :], begun.rstrip().endswith(dialect.opener)
        if dialect.closer in begun:
            if reasoning:
                raise ThinkingOff("enable_thinking" if "enable_thinking" in dialect.source else "thinking")
            return body
        if reasoning is not None:
            return ("" if is_open else dialect.block[0]) + reasoning + dialect.block[1] + body
        if is_open:
            return ("".join(printed.partition(dialect.closer)[1:]) or dialect.block[1]) + body
        return body


def _is_trained(message: Message) -> bool:
    says = (message["content"] or "").strip() or message.get("tool_calls") or message.get("reasoning_content")
    return message["role"] == "assistant" and bool(says) and not message.get("untrained")


def _split_inline(content: str, block: tuple[str, str], opened: bool = False) -> tuple[str | None, str]:
    """With `opened`, the opening tag may be missing: the prompt held it when the text was generated."""
    opener, closer = (tag.strip() for tag in block)
    reasoning, found, words = content.lstrip().partition(closer)
    if found and (reasoning.startswith(opener) or (opened and opener not in reasoning)):
        return reasoning.removeprefix(opener).strip(), words.lstrip()
    return None, content


def _shows(answer: str, text: str | None) -> bool:
    """A template may escape a text as JSON, or change its white space."""
    if not text or (text := text.strip()) in answer:
        return True
    forms = (text, *(json.dumps(text, ensure_ascii=escaped)[1:-1] for escaped in (False, True)))
    return any("".join(form.split()) in "".join(answer.split()) for form in forms)


def _not_once(what: str, turn: int, count: int) -> Unrenderable:
    does = "repeats" if count else "leaves out or cuts"
    return Unrenderable(f"the chat template {does} {what} of turn {turn}. {_OTHER_TEMPLATE}")


def _shapes(messages: list[Message]) -> tuple[_Shape, ...]:
    return tuple(
        (
            message["role"],
            None if message["content"] is None else bool(message["content"]),
            bool(message.get("reasoning_content")),
            len(message.get("tool_calls", ())),
        )
        for message in messages
    )


def _stand_in(index: int, shape: _Shape) -> Message:
    role, has_content, reasons, calls = shape
    message = {"role": role, "content": None if has_content is None else mark(index) * has_content}
    more = {
        "reasoning_content": mark(f"{index}_why") * reasons,
        "tool_calls": [stand_in_call(f"{index}_{number}") for number in range(calls)],
        "name": "tool" * (role == "tool"),
    }
    return message | {name: value for name, value in more.items() if value}


def _parts(message: Message) -> dict[str, str]:
    calls = enumerate(message.get("tool_calls", ()), start=1)
    parts = {"the text": message["content"], "the reasoning": message.get("reasoning_content")}
    parts |= {f"tool call {number}": call["function"]["arguments"]["key"] for number, call in calls}
    return {what: text for what, text in parts.items() if text}


def _without_system(messages: list[Message]) -> list[Message]:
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
