"""Finds the tokens with which a chat template ends an assistant's turn."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sweeper.data.chat import stand_ins
from sweeper.data.chat.message_form import Template
from sweeper.data.chat.stand_ins import ANSWER, CALL, RESULT, TOOLS, USER, mark


@dataclass(frozen=True)
class TurnEnds:
    """Says how a turn of words ends, and how a turn of tool calls does."""

    stop: str
    call_stop: str
    # What to put after a turn that the template leaves without its stop token: that token, perhaps after white space.
    ending: str
    call_ending: str
    closes_in_text: bool = False  # the template ends a turn with text that is no token


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of these texts."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def find_turn_ends(template: Template) -> TurnEnds:
    return _Finder(template).find()


class _Finder:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.eos: str = template.tokenizer.eos_token
        added = {token.content for token in template.tokenizer.added_tokens_decoder.values() if token.content.strip()}
        self.added_token = any_of(added | {self.eos})
        # What follows an answer at the end of the text, and what follows it when the conversation goes on.
        self.after_last = template.render([USER, ANSWER]).rpartition(mark("answer"))[2]
        self.between = template.try_render([USER, ANSWER, USER], prompt=True).rpartition(mark("answer"))[2]
        self.with_call = ""
        if template.keeps_calls:
            self.with_call = template.try_render([USER, CALL], TOOLS)

    def find(self) -> TurnEnds:
        token = self._last_token_of_turn()
        if token is None:
            return self._by_next_role()
        stop = token[0]
        after_stop = self.after_last[token.end() :]
        call_stop = self._call_stop(self.with_call.removesuffix(after_stop)) or stop
        return TurnEnds(stop=stop, call_stop=call_stop, ending=stop, call_ending=call_stop)

    def _last_token_of_turn(self) -> re.Match[str] | None:
        """Returns the token that ends an answer, if one does. Some templates end a turn with two."""
        token = self.added_token.search(self.after_last)
        while token and token[0] != self.eos:
            following = self.added_token.match(self.after_last, token.end())
            if not following:
                break
            # One that comes only at the end of the text is not of the turn.
            ends_every_turn = self.between.startswith(self.after_last[: following.end()])
            if not ends_every_turn or self.after_last[following.end() :].strip():
                break
            token = following
        return token

    def _call_stop(self, with_call: str) -> str | None:
        """Returns the token that a turn of calls ends with, unless it only closes each call."""
        tokens: list[str] = self.added_token.findall(with_call.rpartition(mark("call_value"))[2])
        if not tokens or not with_call.rstrip().endswith(tokens[-1]):
            return None
        two_calls = CALL | {"tool_calls": [stand_ins.call(1), stand_ins.call(2)]}
        text = self.template.try_render([USER, two_calls], TOOLS)
        between_calls = text.partition(mark("1_value"))[2].rpartition(mark("2_value"))[0]
        if tokens[-1] in between_calls:
            return None
        return tokens[-1]

    def _by_next_role(self) -> TurnEnds:
        """Returns the ends of a template in which the next role's marker is all that ends a turn, or nothing is."""
        closes_in_text = bool(self.after_last.strip())
        ending = self.eos
        if not closes_in_text:
            ending = self._leading_marker(self.between) or self.eos
        call_ending = ending
        if self.with_call and ending != self.eos:
            call_text = self.with_call.rstrip()
            answered = self.template.try_render([USER, CALL, RESULT], TOOLS, prompt=True)
            if answered.startswith(call_text):
                call_ending = self._leading_marker(answered[len(call_text) :]) or ending
        return TurnEnds(
            stop=ending.strip(),
            call_stop=call_ending.strip(),
            ending=ending,
            call_ending=call_ending,
            closes_in_text=closes_in_text,
        )

    def _leading_marker(self, text: str) -> str | None:
        """Returns the added token that a text begins with, and the white space before it."""
        token = self.added_token.match(text, len(text) - len(text.lstrip()))
        if not token:
            return None
        return text[: token.end()]
