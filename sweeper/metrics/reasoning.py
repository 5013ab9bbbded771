"""Finds reasoning that never closes, which is no answer however much it looks like one."""

import re
from dataclasses import dataclass

# Each opening marker of a chat template that is no plain tag, with the text that shows that the reasoning is over.
_CLOSERS = {
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>",
    "<|content_thinking|>": "<|content_",
    "to=self<|message|>": "<|start|>assistant to=",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
_TAG = r"<(?=[\w:]+>)(?P<tag>[\w:]*?(?:think|thought|reasoning)[\w:]*)>"  # the look-ahead keeps it linear
_OPENER = re.compile("|".join([_TAG, *map(re.escape, _CLOSERS)]))
_CLOSING_TAG = re.compile(_TAG.replace("<", "</", 1))
_LONGEST_OPENER = 100  # characters


@dataclass(frozen=True)
class Block:
    """A block of reasoning: where it begins in a text, and its two markers."""

    start: int
    opener: str
    closer: str


def _block(match: re.Match[str]) -> Block:
    if match["tag"]:
        return Block(match.start(), match[0], f"</{match['tag']}>")
    return Block(match.start(), match[0], _CLOSERS[match[0]])


def unclosed(text: str) -> Block | None:
    """Returns the block of reasoning that is still open where the text ends."""
    position = 0
    while match := _OPENER.search(text, position):
        block = _block(match)
        position = text.find(block.closer, match.end())
        if position < 0:
            return block
    return None


def after_reasoning(text: str) -> str:
    """Returns what follows the last block of reasoning. The prompt may have opened that."""
    ends = [match.end() for match in _CLOSING_TAG.finditer(text)]
    for match in _OPENER.finditer(text):
        closer = _block(match).closer
        if (position := text.rfind(closer, match.end())) >= 0:
            ends.append(position + len(closer))
    return text[max(ends, default=0) :]


def opened_by(prompt: str) -> Block | None:
    """Returns the block of reasoning that a prompt opens with its last words, as many chat templates do."""
    ending = prompt.rstrip()[-_LONGEST_OPENER:]
    for match in _OPENER.finditer(ending):
        if match.end() == len(ending):
            return _block(match)
    return None


def answer_in(text: str, reference: str) -> str | None:
    """Returns the text before any reasoning that never closes, or None if there was nothing else.

    A marker that the reference leaves open too is a part of the task, and stays.
    """
    block = unclosed(text)
    if block is None:
        return text
    in_reference = unclosed(reference)
    if in_reference and in_reference.opener == block.opener:
        return text
    before = text[: block.start]
    if not before.strip():
        return None
    return before
