"""Suggests the line of YAML that names a file's columns. People paste it, so it is right or there is none."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sweeper.data.labels import columns as label_columns
from sweeper.data.rows.layouts import Layout
from sweeper.data.rows.row import as_switch, as_text
from sweeper.spec.objectives import SFT, TrainingObjective

# The words that a column's name may have.
_ID = r"ids?|idx|index|uuid|key|no|number|unnamed|split|date|time(stamp)?|url"
_PROMPT = r"prompts?|questions?|q|inputs?|in|instructions?|quer(y|ies)|problems?|source|src|requests?|articles?"
_ANSWER = r"completions?|answers?|a|outputs?|out|responses?|targets?|tgt|chosen|solutions?|summary|reply|labels?"
_LABEL = r"labels?|category|class|intent|sentiment|topic"
_UNWANTED = r"rejected|wrong|incorrect|negative|bad|non"
_REASONING = r"reasoning|thinking|thoughts?|cot|rationale"


def for_unknown_format(fields: Mapping[str, Any], task: TrainingObjective = SFT) -> str | None:
    """Returns the `columns:` line for a row of no known format, if its columns leave no doubt."""
    columns = likely_columns(fields, task)
    return _line(columns) if columns else None


def likely_columns(fields: Mapping[str, Any], task: TrainingObjective) -> dict[str, str] | None:
    names = [name for name in fields if name and _may_be_learnt(name)]
    if task.rows == "labels":
        return label_columns.by_content({name: fields[name] for name in names})
    if task is not SFT:
        return None
    if len(names) == 1:
        role = "messages" if _holds_turns(fields[names[0]]) else "text"
        return {role: names[0]}
    prompts = _having(names, _PROMPT)
    answers = _having(names, _ANSWER)
    if len(names) == 2:
        prompts, answers = _completed(names, prompts, answers)
    if len(prompts) == len(answers) == 1 and prompts != answers:
        return {"prompt": prompts[0], "completion": answers[0]}
    return None


def _completed(names: list[str], prompts: list[str], answers: list[str]) -> tuple[list[str], list[str]]:
    """Gives two columns their roles. One telling name settles both; with none, the order does."""
    if not prompts:
        prompts = [name for name in names if name not in answers][:1]
    if not answers:
        answers = [name for name in names if name not in prompts]
    return prompts, answers


def for_unread(name: str, value: Any, layout: Layout, named_roles: Sequence[str]) -> str | None:
    """Returns how to have a column read that is not. The spec's `data.columns` has the `named_roles` already."""
    if name == "rejected":
        return "To train on the preference, write under train: objective: dpo"
    if not _may_be_learnt(name) or as_text(value) is None or layout.format == "classification":
        return None
    if layout.format == "text":
        return _beside_text(name, layout.columns["text"])
    return _beside_answer(name, value, layout, named_roles)


def _beside_text(name: str, text_column: str) -> str:
    hint = f"If it is the answer to learn, write under data: {_line({'prompt': text_column, 'completion': name})}"
    if _has_word(name, _LABEL):
        hint += "\n  For a classifier, write under train: objective: classification"
    return hint


def _beside_answer(name: str, value: Any, layout: Layout, named_roles: Sequence[str]) -> str | None:
    named = {role: layout.columns[role] for role in named_roles}
    if as_switch(value) is not None:
        return f"To train only on the rows where it is true, write under data: {_line(named | {'keep': name})}"
    if layout.format == "completion" and _has_word(name, _REASONING):
        text = f"<think>\n{{{{ row[{name!r}] }}}}\n</think>\n\n{{{{ {layout.columns['completion']} }}}}"
        return f"To learn it before the answer, write under data: template: {json.dumps({'completion': text})}"
    if layout.format == "chat" or "input" in layout.columns:
        return None
    return f"If it belongs in the prompt, write under data: {_line(named | {'input': name})}"


def _has_word(name: str, pattern: str) -> bool:
    """Returns whether a word of the name matches. Words are parted by punctuation, or as in camelCase."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return any(re.fullmatch(pattern, word) for word in re.findall(r"[^\W_]+", spaced.lower()))


def _having(names: list[str], pattern: str) -> list[str]:
    return [name for name in names if _has_word(name, pattern)]


def _may_be_learnt(name: str) -> bool:
    return not _has_word(name, _ID) and not _has_word(name, _UNWANTED)


def _holds_turns(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _line(columns: Mapping[str, str]) -> str:
    entries = []
    for role, name in columns.items():
        if not name.isidentifier():
            name = json.dumps(name, ensure_ascii=False)
        entries.append(f"{role}: {name}")
    return "columns: {" + ", ".join(entries) + "}"
