"""Finds how a chat template prints a turn's reasoning, and parts reasoning from the words that follow it."""

import re
from dataclasses import dataclass
from os.path import commonprefix

from sweeper.data.chat.message_form import Template
from sweeper.data.chat.stand_ins import ANSWER, USER, mark

_SWITCHES = ("enable_thinking", "thinking")
_THINK_TAG = re.compile(r"</?([\w:]*(?:think|thought|reasoning)\w*)>")


@dataclass(frozen=True)
class Block:
    """Holds the text that comes before and after reasoning, with its line breaks."""

    start: str
    end: str

    @property
    def opener(self) -> str:
        return self.start.strip()

    @property
    def closer(self) -> str:
        return self.end.strip()

    def split(self, content: str, may_be_open: bool = False) -> tuple[str | None, str]:
        """Returns the reasoning that a text begins with, or None, and the rest of the text.

        With `may_be_open`, the opening tag may be missing: the prompt held it when the text was generated.
        """
        reasoning, closer, words = content.lstrip().partition(self.closer)
        is_opened = reasoning.startswith(self.opener) or (may_be_open and self.opener not in reasoning)
        if closer and is_opened:
            return reasoning.removeprefix(self.opener).strip(), words.lstrip()
        return None, content


THINK = Block("<think>\n", "\n</think>\n\n")
_OTHER_BLOCKS = [Block("<|channel>thought\n", "\n<channel|>"), Block("[THINK]", "[/THINK]")]


@dataclass(frozen=True)
class ReasoningForm:
    """Says how a template prints reasoning."""

    block: Block
    has_place: bool  # whether the template knows of reasoning at all
    wants_field: bool  # whether reasoning in <think> tags must be moved to `reasoning_content`
    answer_lead: str  # what an answer's own words come after, with reasoning or without
    switch_to_set: str | None  # the template's variable that asks the model to reason, if that is off


def find_reasoning_form(template: Template, source: str) -> ReasoningForm:
    block = _find_block(source)
    by_field = template.try_render([USER, ANSWER | {"reasoning_content": mark("why")}])
    after_reasoning = by_field.partition(mark("why"))[2]  # empty if the template does not print the field
    inline_content = THINK.start + mark("why") + THINK.end + mark("answer")
    inline_turn = template.try_render([USER, ANSWER | {"content": inline_content}]).rpartition(mark("user"))[2]
    misreads_inline = "</think>" not in after_reasoning or inline_turn.count("</think>") > 1
    return ReasoningForm(
        block=block,
        has_place=bool(after_reasoning) or block.closer in source or block.opener in source,
        wants_field=block != THINK or (bool(after_reasoning) and misreads_inline),
        answer_lead=_answer_lead(template, block, after_reasoning),
        switch_to_set=_switch_that_is_off(template),
    )


def _switch_that_is_off(template: Template) -> str | None:
    """Returns the switch that changes the prompt, if the template's own prompt is the one for off."""
    prompt = template.try_render([USER], prompt=True)
    for switch in _SWITCHES:
        off, on = (template.prompt_with({switch: value}) for value in (False, True))
        if on and prompt == off != on:
            return switch
    return None


def _find_block(source: str) -> Block:
    tag = _THINK_TAG.search(source)
    if tag:
        return Block(f"<{tag[1]}>\n", f"\n</{tag[1]}>\n\n")
    for block in _OTHER_BLOCKS:
        if block.closer in source:
            return block
    return THINK


def _answer_lead(template: Template, block: Block, after_reasoning: str) -> str:
    prompt = template.try_render([USER], prompt=True)
    plain = template.try_render([USER, ANSWER])
    if not plain.startswith(prompt):
        return block.closer
    lead = plain.partition(mark("answer"))[0][len(prompt) :]
    if after_reasoning:
        lead = _common_suffix(lead, after_reasoning.partition(mark("answer"))[0])
    if block.closer in lead or not lead.strip():
        return block.closer
    return lead.strip()


def _common_suffix(first: str, second: str) -> str:
    return commonprefix([first[::-1], second[::-1]])[::-1]  # noqa: RUF071
