"""Reads a conversation that is written as one text, as in `Human: Hello. Assistant: Hi.`"""

import re

from sweeper.data.chat.contents import Message

# What comes before a speaker's name, the strictest first. Where an empty line parts the turns, a name that merely
# begins a line is a part of its turn.
_SEPARATORS = (r"### ?", r"\n\r?\n *", r"\n *", r" ")
_OPENING = re.compile(r"\s*+(?:### ?)?(Human|User):")
_OPENING_AFTER_SYSTEM = re.compile(r"\n\r?\n(Human):")  # Anthropic's prompts may begin with a system prompt
_REPLY = re.compile(r"\s*+(?:### ?)?Assistant:")


def turns_of(text: str) -> list[Message]:
    """Returns the turns of a text that opens with a user's turn, or else none. An open last turn is empty."""
    opening = _OPENING.match(text) or _OPENING_AFTER_SYSTEM.search(text)
    if opening is None:
        return []
    system = text[: opening.start()].strip()
    rest = text[opening.end() :]
    separator = next((form for form in _SEPARATORS if re.search(f"{form}Assistant:", rest)), _SEPARATORS[1])
    first, *others = re.split(f"{separator}({opening[1]}|Assistant):", rest)
    turns: list[Message] = [{"role": "user", "content": first.strip()}]
    for speaker, words in zip(others[::2], others[1::2], strict=True):
        turns.append({"role": "assistant" if speaker == "Assistant" else "user", "content": words.strip()})
    if system:
        turns.insert(0, {"role": "system", "content": system})
    return turns


def whole(text: str) -> list[Message]:
    """Returns the turns of a transcript in which the assistant speaks, or else none."""
    turns = turns_of(text)
    if not any(turn["role"] == "assistant" for turn in turns):
        return []
    return merged(turns)


def asked_in(prompt: str, answer: str) -> list[Message]:
    """Returns a prompt's turns if `Assistant:` ends it or begins its answer, or else none.

    Any other prompt may only quote a conversation, as one that asks for its summary does.
    """
    turns = turns_of(prompt)
    if not turns:
        return []
    if turns[-1] == {"role": "assistant", "content": ""}:
        return turns[:-1]
    if turns[-1]["role"] == "user" and _REPLY.match(answer):
        return turns
    return []


def opens_with_user(text: str) -> bool:
    return _OPENING.match(text) is not None


def reply(answer: str) -> Message:
    """Returns the turn that an answer adds to a transcript."""
    speaker = _REPLY.match(answer)
    if speaker:
        answer = answer[speaker.end() :]
    return {"role": "assistant", "content": answer.strip()}


def merged(turns: list[Message]) -> list[Message]:
    """Makes one turn of those that a speaker takes in a row, since many chat templates want speakers to alternate."""
    messages: list[Message] = []
    for turn in turns:
        if messages and messages[-1]["role"] == turn["role"]:
            words = f"{messages[-1]['content']}\n\n{turn['content']}".strip()
            messages[-1] = turn | {"content": words}
        else:
            messages.append(turn)
    return messages
