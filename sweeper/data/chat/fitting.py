"""Moves what a chat template has no place for into turns that it prints, and says so."""

from collections.abc import Callable

from sweeper.data.chat.contents import Message
from sweeper.data.chat.dialect import Dialect
from sweeper.data.chat.reasoning import THINK
from sweeper.data.chat.tools import call_as_json
from sweeper.data.rows.examples import Conversation

# Takes the words that follow the number in a note, such as `conversations had ...`.
TakeNote = Callable[[str], None]


def is_trained(message: Message) -> bool:
    """Returns whether a message carries loss: it is the assistant's, says something, and is not switched off."""
    if message["role"] != "assistant" or message.get("untrained"):
        return False
    text = message["content"] or ""
    return bool(text.strip() or message.get("tool_calls") or message.get("reasoning_content"))


def fit(conversation: Conversation, dialect: Dialect, note: TakeNote) -> list[Message]:
    """Returns the conversation's messages, changed so that the template prints all that they say."""
    if conversation.tools and not dialect.keeps_tools:
        note("conversations list tools that the chat template does not print")
    fitted: list[Message] = []
    previous_role = None
    for message in conversation.messages:
        role = message["role"]
        if role == "tool":
            _add_result(fitted, message, dialect, note, follows_result=previous_role == "tool")
        else:
            if "name" in message and not dialect.keeps_names:
                note("conversations have a message with the key name, which the chat template does not print")
            if role == "assistant":
                message = _fit_answer(message, dialect, note)
            fitted.append(message)
        previous_role = role
    return fitted


def _add_result(fitted: list[Message], result: Message, dialect: Dialect, note: TakeNote, follows_result: bool) -> None:
    """Adds a tool's result. Where the template has no place for results, a run of them becomes one user turn."""
    if dialect.keeps_results:
        fitted.append(result)
        return
    note("conversations had their tool results made user turns: the chat template has no place for them")
    if follows_result:
        fitted[-1]["content"] += "\n" + result["content"]
    else:
        fitted.append({"role": "user", "content": result["content"]})


def _fit_answer(answer: Message, dialect: Dialect, note: TakeNote) -> Message:
    message = dict(answer)
    _drop_stop_tokens(message, dialect, note)
    _move_reasoning_to_field(message, dialect)
    if message.get("reasoning_content") and not dialect.reasoning.has_place and is_trained(message):
        note("conversations had their reasoning put in <think> tags: the chat template has no place for it")
    if message.get("tool_calls") and not dialect.keeps_calls:
        note("conversations had their tool calls written as JSON: the chat template has no place for them")
        lines = [call_as_json(call) for call in message.pop("tool_calls")]
        if message["content"]:
            lines.insert(0, message["content"])
        message["content"] = "\n".join(lines)
    return message


def _drop_stop_tokens(message: Message, dialect: Dialect, note: TakeNote) -> None:
    while message["content"] and message["content"].rstrip().endswith(dialect.stops):
        note("conversations have an answer that ends with its own stop token, which is trained once")
        content = message["content"].rstrip()
        stop = next(stop for stop in dialect.stops if content.endswith(stop))
        message["content"] = content.removesuffix(stop)


def _move_reasoning_to_field(message: Message, dialect: Dialect) -> None:
    """Moves reasoning in <think> tags to `reasoning_content`, if the template wants it there or some is there."""
    inline, words = THINK.split(message["content"] or "")
    if inline is None or not (dialect.reasoning.wants_field or "reasoning_content" in message):
        return
    in_field = message.get("reasoning_content", "").strip()
    thoughts = [thought for thought in dict.fromkeys([in_field, inline]) if thought]
    message["content"] = words
    message["reasoning_content"] = "\n\n".join(thoughts)


def without_system(messages: list[Message]) -> list[Message]:
    """Puts each system prompt at the start of the user's turn that follows it, or else in a user's turn of its own."""
    merged: list[Message] = []
    prompts: list[str] = []
    for message in messages:
        if message["role"] == "system":
            prompts.append(message["content"])
            continue
        if message["role"] == "user":
            message = message | {"content": "\n\n".join([*prompts, message["content"]])}
        elif prompts:
            merged.append({"role": "user", "content": "\n\n".join(prompts)})
        merged.append(message)
        prompts = []
    return merged
