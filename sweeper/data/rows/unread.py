"""Says how to have a column read that is not. Each hint is tried on the row before it is given."""

import json

from sweeper.data.rows import column_hints, ratings
from sweeper.data.rows.column_hints import has_word
from sweeper.data.rows.fields import Fields
from sweeper.data.rows.row import as_switch, as_text, column_key

_LABEL = r"labels?|category|class|intent|sentiment|topic"
_REASONING = r"reasoning|thinking|thoughts?|cot|rationale"
# What is said of a pair's answers would give the better one away.
_OF_AN_ANSWER = r"chosen|models?|responses?|answers?|generations?|critiques?|feedback|rationale|status|order|judge|a|b"


def hints_for(fields: Fields, name: str) -> list[str]:
    value = fields.row.fields[name]
    if fields.settings.templates or fields.format == "classification":
        return []
    is_pair = fields.settings.objective != "sft"
    if has_word(name, "rejected") and not is_pair:
        return _for_rejected(fields, name)
    if has_word(name, "safer") and fields.has("answer_a"):
        return fields.hint("To choose by it instead", [fields.named | {"winner": name}])
    if column_hints.is_identifier(name) or column_hints.is_judgement(name) or as_text(value) is None:
        return []
    if fields.format == "text":
        return _beside_text(fields, name)
    if as_switch(value) is not None:
        return _for_switch(fields, name)
    return _beside_answer(fields, name, is_pair)


def _beside_answer(fields: Fields, name: str, is_pair: bool) -> list[str]:
    if not column_hints.may_be_learnt(name, fields.row.fields[name]):
        return []
    if has_word(name, _REASONING) and fields.has("completion"):
        return _for_reasoning(fields, name)
    if is_pair and (has_word(name, _OF_AN_ANSWER) or _has_turns(fields)):
        return []
    if fields.name("input"):
        return []
    return fields.hint("If it belongs in the prompt", [fields.named | {"input": name}])


def _for_rejected(fields: Fields, name: str) -> list[str]:
    if has_word(name, "model") or column_hints.is_judgement(name):
        return []
    prompt = {role: column for role, column in fields.named.items() if role in ("prompt", "instruction", "system")}
    return fields.hint("To train on the preference", [prompt], objective="dpo")


def _beside_text(fields: Fields, name: str) -> list[str]:
    if fields.is_read(name) or not (
        column_hints.may_be_learnt(name, fields.row.fields[name]) or has_word(name, _LABEL)
    ):
        return []
    text = fields.columns["text"]
    lines = fields.hint("If it is the answer to learn", [{"prompt": text, "completion": name}])
    if has_word(name, _LABEL):
        options = [fields.named, fields.named | {"label": name}]
        lines += fields.hint("For a classifier", options, objective="classification")
    return lines


def _for_switch(fields: Fields, name: str) -> list[str]:
    """Offers a column as a filter. A 0 or a 1 is one only by its name, since the next row may have a 2."""
    value = fields.row.fields[name]
    is_number = ratings.as_number(value) is not None and str(value).lower() not in ("true", "false")
    if is_number and not has_word(name, "is|keep|label|correct|valid|good|accepted"):
        return []
    return fields.hint("To train only on the rows where it is true", [fields.named | {"keep": name}])


def _for_reasoning(fields: Fields, name: str) -> list[str]:
    column = fields.columns["completion"]
    if as_text(fields.values[column]) is None:
        return []
    answer = next(written for written in reversed(fields.row.fields) if column_key(written) == column)
    text = f"<think>\n{{{{ row[{name!r}] }}}}\n</think>\n\n{{{{ row[{answer!r}] }}}}"
    return [f"To learn it before the answer, write under data: template: {json.dumps({'completion': text})}"]


def _has_turns(fields: Fields) -> bool:
    """Returns whether a pair has conversations, beside which a prompt's column may be read only to compare it."""
    cells = [fields.values.get(column) for column in fields.columns.values()]
    return any(isinstance(fields.parse_turns(cell), list) for cell in cells)
