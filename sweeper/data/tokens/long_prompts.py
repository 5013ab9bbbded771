"""Shortens a prompt from its start, since its question is at its end.

The oldest exchanges go first, and then the start of the last text. The system prompt and the template's frame stay.
A prompt is cut as text, so the tokens that are trained on are those that its text gives at inference.
"""

import bisect
import re
from collections.abc import Callable
from dataclasses import replace

from sweeper.data.chat import fitting
from sweeper.data.chat.contents import Message
from sweeper.data.chat.render import ChatRenderer
from sweeper.data.chat.turn_ends import any_of
from sweeper.data.rows.examples import Conversation, Outline, Pair
from sweeper.data.tokens.vocabulary import Vocabulary

_ROLE_LINE = re.compile(r"\w*\n+")  # follows a template's marker, as in `<|im_start|>user`
_STAND_IN: Message = {"role": "assistant", "content": "."}  # so that both sides of a pair are cut alike


class PromptCutter:
    """Cuts prompts to `limit` tokens. Each method returns its example itself if that fits, or if no cut would do."""

    def __init__(self, vocabulary: Vocabulary, limit: int) -> None:
        self.vocabulary = vocabulary
        self.limit = limit
        markers = [token for token in vocabulary.added.values() if token.strip()]
        self._marker = any_of(markers) if markers else None

    def cut_text(self, pair: Pair, count_tokens: Callable[[str], int]) -> Pair:
        """Cuts a plain prompt. `count_tokens` counts its special tokens too."""
        if count_tokens(pair.prompt) <= self.limit:
            return pair
        outline = self._outline_of(pair)

        def from_exchange(first: int) -> Outline:
            return replace(outline, earlier=outline.earlier[first:])

        starts = list(range(len(outline.earlier) + 1))
        first = self._first_that_fits(starts, lambda start: count_tokens(from_exchange(start).text))
        if first is not None:
            return replace(pair, prompt=from_exchange(first).text, outline=None)
        last = replace(outline, earlier=())
        body = self._ending_of(last.body, lambda body: count_tokens(replace(last, body=body).text))
        if not body:
            return pair
        return replace(pair, prompt=replace(last, body=body).text, outline=None)

    def cut_chat(self, chat: Conversation, renderer: ChatRenderer, at_first_answer: bool) -> Conversation:
        """Cuts the prompt of a conversation's last trained answer, or of its first."""
        trained = [index for index, message in enumerate(chat.messages) if fitting.is_trained(message)]
        if not trained:
            return chat
        end = trained[0] if at_first_answer else trained[-1]
        context = chat.messages[:end]

        def count_tokens(messages: list[Message]) -> int:
            return len(
                self.vocabulary.clipped_ids(renderer.prompt_for(Conversation([*messages, _STAND_IN], chat.tools)))
            )

        starts = _exchange_starts(context)
        if not starts or count_tokens(context) <= self.limit:
            return chat
        first = self._first_that_fits(starts, lambda start: count_tokens(_from_turn(context, start)))
        if first is not None:
            return replace(chat, messages=_from_turn(context, first) + chat.messages[end:])
        *before, question = _from_turn(context, starts[-1])
        if question["role"] != "user":  # the calls and results since the question are too long by themselves
            return chat

        def asking(words: str) -> list[Message]:
            return [*before, question | {"content": chat.instruction + words}]

        words = question["content"].removeprefix(chat.instruction)
        words = self._ending_of(words, lambda ending: count_tokens(asking(ending)))
        if not words:
            return chat
        return replace(chat, messages=asking(words) + chat.messages[end:])

    def _first_that_fits(self, starts: list[int], count_tokens: Callable[[int], int]) -> int | None:
        if count_tokens(starts[-1]) > self.limit:
            return None
        index = bisect.bisect_left(
            starts, True, hi=len(starts) - 1, key=lambda start: count_tokens(start) <= self.limit
        )
        return starts[index]

    def _ending_of(self, text: str, count_tokens: Callable[[str], int]) -> str:
        """Returns as much of the text's end as leaves its prompt within the limit, which may be nothing."""
        ids = self.vocabulary.ending_ids(text, self.limit)
        room = min(len(ids), self.limit - count_tokens("") + 1)  # one more, since a token may join the frame's
        while room > 0:
            # A character of several tokens that is cut in two is decoded as replacement marks.
            size = len(self.vocabulary.tokenizer.decode(ids[-room:]).lstrip("\ufffd"))
            ending = text[max(0, len(text) - size) :]
            excess = count_tokens(ending) - self.limit
            if excess <= 0:
                return ending if ending.strip() else ""
            room -= excess
        return ""

    def _outline_of(self, pair: Pair) -> Outline:
        """Returns the prompt's parts. Of one that is written in a template, only the longest text may be cut."""
        outline = pair.outline or Outline(body=pair.prompt)
        if self._marker is None or not self._marker.search(outline.body):
            return outline
        text = outline.body
        edges = [0, *(edge for marker in self._marker.finditer(text) for edge in marker.span()), len(text)]
        start, end = max(zip(edges[::2], edges[1::2], strict=True), key=lambda span: span[1] - span[0])
        role_line = _ROLE_LINE.match(text, start, end) if start else None
        if role_line:
            start = role_line.end()
        return replace(outline, lead=outline.lead + text[:start], body=text[start:end], tail=text[end:] + outline.tail)


def _exchange_starts(messages: list[Message]) -> list[int]:
    """Returns where a conversation may begin: at a user's turn, so that no call is parted from its result."""
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def _from_turn(messages: list[Message], start: int) -> list[Message]:
    return [message for message in messages[:start] if message["role"] == "system"] + messages[start:]
