"""Writes all that shapes a chat's tokens into the template itself, which is saved with the weights.

Whoever loads them, with whatever program, then gets the ids that the model was trained on.
"""

import contextlib
import datetime
import re
from collections.abc import Callable, Mapping
from typing import Any

from sweeper.spec.inputs import chat_templates

# Some templates print today's date, which would change the tokens, and so the study, overnight.
_FIXED_DATE = datetime.date(2025, 1, 1)
_DATE_MACRO = "{%- macro strftime_now(format) -%}"
_OPENING = re.compile(r"\{\{- \('([^']*)'\) \}\}")
_QUESTION = {"role": "user", "content": "Q7319"}
_ANSWER = {"role": "assistant", "content": "A7319"}


class Unrenderable(Exception):
    """The chat template rejects a conversation, or would lose a part of it."""


def render(
    tokenizer: Any,
    messages: list[Any],
    tools: list[Any] | None = None,
    prompt: bool = False,
    values: Mapping[str, Any] | None = None,
) -> str:
    """Returns the conversation as text. With `prompt`, it ends by asking for an answer."""
    options = {"tools": tools, "tokenize": False, "add_generation_prompt": prompt, **(values or {})}
    try:
        return str(tokenizer.apply_chat_template(messages, **options))
    except Exception as error:  # a template is a program, and may raise anything
        reason = str(error).rstrip(".!")
        raise Unrenderable(
            f"the chat template rejects this conversation: {reason}. Change the row, or set model.chat_template."
        ) from None


def source_of(tokenizer: Any) -> str:
    """Returns the text of all of a tokenizer's templates. It may have several, such as one for chats with tools."""
    template = tokenizer.chat_template or ""
    if isinstance(template, str):
        return template
    return "\n".join(template.values())


def leading_ids(tokenizer: Any) -> list[int]:
    """Returns whatever this tokenizer puts in front of a text."""
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    wrapped = tokenizer("a", add_special_tokens=True)["input_ids"]
    return list(wrapped[: wrapped.index(bare[0])])


def written_in(tokenizer: Any) -> Callable[[str], bool]:
    """Returns a test of whether a prompt was already put in this template.

    Such a prompt opens with one of the template's markers, or asks for an answer as the template does.
    """
    try:
        asked = render(tokenizer, [_QUESTION], prompt=True)
    except Unrenderable:  # it takes its content in parts, or is refused with the first conversation
        asked = source_of(tokenizer)
    markers = tuple(token for token in tokenizer.get_added_vocab() if token.strip() and token in asked)
    ending = asked.partition(_QUESTION["content"])[2].strip()

    def is_in_template(prompt: str) -> bool:
        if prompt.lstrip().startswith(markers):
            return True
        return bool(ending) and prompt.rstrip().endswith(ending)

    return is_in_template


def settle(tokenizer: Any, values: Mapping[str, Any], bos: bool | str) -> str:
    """Writes `values`, a fixed date, a generation prompt and BOS into the template, as far as it needs them.

    Returns the text that the template now prints first: BOS where `bos` is true, or is `auto` and it had none.
    """
    tokenizer.chat_template = tokenizer.chat_template or chat_templates.named("plain")
    earlier_opening = _OPENING.match(source_of(tokenizer))
    _rewrite(tokenizer, lambda source: _defaults(values) + _fixed_date(source, values) + source)
    # One that fails here takes its content in parts, or is refused with the first conversation.
    with contextlib.suppress(Unrenderable):
        _add_generation_prompt(tokenizer)
    opening = ""
    if bos:
        with contextlib.suppress(Unrenderable):
            opening = _opening(tokenizer, always=bos is True)
    if opening:
        _rewrite(tokenizer, lambda source: f"{{{{- ({opening!r}) }}}}{source}")
    elif earlier_opening:  # written by an earlier study, whose held-out prompts must stay the same
        opening = earlier_opening[1]
    return opening


def _rewrite(tokenizer: Any, change: Callable[[str], str]) -> None:
    template = tokenizer.chat_template
    if isinstance(template, dict):
        tokenizer.chat_template = {name: change(source) for name, source in template.items()}
    else:
        tokenizer.chat_template = change(template)


def _defaults(values: Mapping[str, Any]) -> str:
    """Returns Jinja that gives each variable this value, unless the caller passes another."""
    return "".join(
        f"{{%- set {name} = {name} if {name} is defined and {name} is not none else {value!r} %}}\n"
        for name, value in values.items()
    )


def _fixed_date(source: str, values: Mapping[str, Any]) -> str:
    """Returns a macro in place of transformers' `strftime_now`. One that is passed in would arrive as text."""
    if "strftime_now" not in source or _DATE_MACRO in source:
        return ""
    codes = sorted(set(re.findall(r"%-?[aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ]", f"{source}{values}")))
    filters = "".join(f" | replace({code!r}, {_FIXED_DATE.strftime(code)!r})" for code in codes)
    return f"{_DATE_MACRO}{{{{ format{filters} }}}}{{%- endmacro %}}\n"


def _add_generation_prompt(tokenizer: Any) -> None:
    """Teaches a template to ask for an answer. Otherwise the model would have to write its own role's header."""
    if "add_generation_prompt" in source_of(tokenizer):
        return
    asked = render(tokenizer, [_QUESTION])
    answered = render(tokenizer, [_QUESTION, _ANSWER])
    header = answered.partition(_ANSWER["content"])[0][len(asked) :].rstrip(" ")
    if header.strip() and answered.startswith(asked):
        addition = f"{{% if add_generation_prompt %}}{{{{ {header!r} }}}}{{% endif %}}"
        _rewrite(tokenizer, lambda source: source.removesuffix("\n") + addition)


def _opening(tokenizer: Any, always: bool) -> str:
    """Returns the text to print first as BOS. Unless `always`, it is empty if the template prints BOS already."""

    def ids(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    leading = leading_ids(tokenizer)
    text = render(tokenizer, [_QUESTION], prompt=True)
    if not always and ids(text)[: len(leading)] == leading:
        return ""
    bos = "".join(tokenizer.convert_ids_to_tokens(leading))
    wanted = leading + ids(text)
    # SentencePiece puts a space before the start of a text, but not after a BOS that is part of it.
    if ids(bos + text) != wanted and ids(f"{bos} {text}") == wanted:
        return f"{bos} "
    return bos
