"""Writes all that shapes a chat's tokens into the template itself, which is saved with the weights.

Whoever loads them, with whatever program, then gets the ids that the model was trained on.
"""

import contextlib
import datetime
import re
from collections.abc import Callable, Mapping
from typing import Any

from sweeper.spec import chat_templates

# Some templates print today's date, which would change the tokens, and so the study, overnight.
_FIXED_DATE = datetime.date(2025, 1, 1)
_DATE_MACRO = "{%- macro strftime_now(format) -%}"
_OPENING = re.compile(r"\{\{- \('([^']*)'\) \}\}")
_QUESTION, _ANSWER = {"role": "user", "content": "Q7319"}, {"role": "assistant", "content": "A7319"}


class Unrenderable(Exception):
    pass


def render(tokenizer: Any, messages: list[Any], tools: list[Any] | None = None, prompt: bool = False) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=prompt))
    except Exception as error:  # a template is a program, and may raise anything
        reason = str(error).rstrip(".!")
        raise Unrenderable(
            f"the chat template rejects this conversation: {reason}. Change the row, or set model.chat_template."
        ) from None


def source_of(tokenizer: Any) -> str:
    """A tokenizer may have several templates, such as one for chats with tools."""
    template = tokenizer.chat_template or ""
    return template if isinstance(template, str) else "\n".join(template.values())


def leading_ids(tokenizer: Any) -> list[int]:
    """Whatever this tokenizer puts in front of a text."""
    bare, wrapped = (tokenizer("a", add_special_tokens=added)["input_ids"] for added in (False, True))
    return list(wrapped[: wrapped.index(bare[0])])


def written_in(tokenizer: Any) -> Callable[[str], bool]:
    """Tells a prompt that was already put in this template: it opens with one of its markers, or asks as it does."""
    try:
        asked = render(tokenizer, [_QUESTION], prompt=True)
    except Unrenderable:  # it takes its content in parts, or is refused with the first conversation
        asked = source_of(tokenizer)
    markers = tuple(token for token in tokenizer.get_added_vocab() if token.strip() and token in asked)
    ending = asked.partition(_QUESTION["content"])[2].strip()
    return lambda prompt: prompt.lstrip().startswith(markers) or bool(ending and prompt.rstrip().endswith(ending))


def settle(tokenizer: Any, values: Mapping[str, Any], bos: bool | str) -> str:
    """Returns the text that the template now prints first: BOS where `bos` is true, or is `auto` and it had none."""
    tokenizer.chat_template = tokenizer.chat_template or chat_templates.named("plain")
    settled = _OPENING.match(source_of(tokenizer))  # by an earlier study, whose held-out prompts must stay the same
    _rewrite(tokenizer, lambda source: _defaults(values) + _fixed_date(source, values) + source)
    opening = ""
    # One that fails here takes its content in parts, or is refused with the first conversation.
    with contextlib.suppress(Unrenderable):
        _add_generation_prompt(tokenizer)
    with contextlib.suppress(Unrenderable):
        opening = _opening(tokenizer, always=bos is True) if bos else ""
    _rewrite(tokenizer, lambda source: f"{{{{- ({opening!r}) }}}}{source}" if opening else source)
    return opening or (settled[1] if settled else "")


def _rewrite(tokenizer: Any, change: Callable[[str], str]) -> None:
    template = tokenizer.chat_template
    several = isinstance(template, dict)
    tokenizer.chat_template = {name: change(each) for name, each in template.items()} if several else change(template)


def _defaults(values: Mapping[str, Any]) -> str:
    return "".join(
        f"{{%- set {name} = {name} if {name} is defined and {name} is not none else {value!r} %}}\n"
        for name, value in values.items()
    )


def _fixed_date(source: str, values: Mapping[str, Any]) -> str:
    """A macro in place of transformers' function. One that is passed in would reach the template as text."""
    if "strftime_now" not in source or _DATE_MACRO in source:
        return ""
    codes = sorted(set(re.findall(r"%-?[aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ]", f"{source}{values}")))
    filters = "".join(f" | replace({code!r}, {_FIXED_DATE.strftime(code)!r})" for code in codes)
    return f"{_DATE_MACRO}{{{{ format{filters} }}}}{{%- endmacro %}}\n"


def _add_generation_prompt(tokenizer: Any) -> None:
    """A template that cannot ask for an answer would leave the model to write its own role's header."""
    if "add_generation_prompt" not in source_of(tokenizer):
        asked, answered = render(tokenizer, [_QUESTION]), render(tokenizer, [_QUESTION, _ANSWER])
        header = answered.partition(_ANSWER["content"])[0][len(asked) :].rstrip(" ")
        if header.strip() and answered.startswith(asked):
            addition = f"{{% if add_generation_prompt %}}{{{{ {header!r} }}}}{{% endif %}}"
            _rewrite(tokenizer, lambda source: source.removesuffix("\n") + addition)


def _opening(tokenizer: Any, always: bool) -> str:
    def ids(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    leading, text = leading_ids(tokenizer), render(tokenizer, [_QUESTION], prompt=True)
    if not always and ids(text)[: len(leading)] == leading:
        return ""
    bos = "".join(tokenizer.convert_ids_to_tokens(leading))
    # SentencePiece puts a space before the start of a text, but not after a BOS that is part of it.
    return f"{bos} " if ids(bos + text) != leading + ids(text) == ids(f"{bos} {text}") else bos
