"""The line of YAML to suggest for a file's columns. People paste it, so it is right or there is none."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sweeper.data.rows.row import as_switch, as_text

_ID = r"ids?|idx|index|uuid|key|no|number|unnamed|split|date|time(stamp)?|url"
_PROMPT = r"prompts?|questions?|q|inputs?|in|instructions?|quer(y|ies)|problems?|source|src|requests?|articles?"
_ANSWER = r"completions?|answers?|a|outputs?|out|responses?|targets?|tgt|chosen|solutions?|summary|reply|labels?"
_LABEL = r"labels?|category|class|intent|sentiment|topic"
_UNWANTED = r"rejected|wrong|incorrect|negative|bad|non"
_REASONING = r"reasoning|thinking|thoughts?|cot|rationale"


def _says(name: str, words: str) -> bool:
    parts = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return any(re.fullmatch(words, part) for part in parts)


def _line(columns: Mapping[str, str]) -> str:
    shown = {
        role: name if name.isidentifier() else json.dumps(name, ensure_ascii=False) for role, name in columns.items()
    }
    return "columns: {" + ", ".join(f"{role}: {name}" for role, name in shown.items()) + "}"


def for_unknown_format(fields: Mapping[str, Any]) -> str | None:
    names = [name for name in fields if name and not _says(name, _ID) and not _says(name, _UNWANTED)]
    chats = [name for name in names if isinstance(fields[name], list) and any(type(t) is dict for t in fields[name])]
    if len(names) == 1:
        return _line({"messages" if chats else "text": names[0]})
    prompts, answers = ([name for name in names if _says(name, words)] for words in (_PROMPT, _ANSWER))
    if len(names) == 2:  # one telling name settles both; with none, the order does
        prompts = prompts or [name for name in names if name not in answers][:1]
        answers = answers or [name for name in names if name not in prompts]
    if len(prompts) == len(answers) == 1 and prompts != answers:
        return _line({"prompt": prompts[0], "completion": answers[0]})
    return None


def for_unread(name: str, value: Any, kind: str, columns: Mapping[str, str], named: Sequence[str]) -> str | None:
    """`columns` gives the format's roles, of which the spec has `named` some."""
    kept = {role: columns[role] for role in named}
    if name == "rejected":
        return "To train on the preference, write under train: objective: dpo"
    if _says(name, _ID) or _says(name, _UNWANTED) or as_text(value) is None or kind == "classification":
        return None
    if kind == "text":
        line = _line({"prompt": columns["text"], "completion": name})
        other = "\n  For a classifier, write under train: objective: classification" * _says(name, _LABEL)
        return f"If it is the answer to learn, write under data: {line}{other}"
    if as_switch(value) is not None:
        return f"To train only on the rows where it is true, write under data: {_line(kept | {'keep': name})}"
    if kind == "completion" and _says(name, _REASONING):
        text = f"<think>\n{{{{ row[{name!r}] }}}}\n</think>\n\n{{{{ {columns['completion']} }}}}"
        return f"To learn it before the answer, write under data: template: {json.dumps({'completion': text})}"
    if kind == "chat" or "input" in columns:
        return None
    return f"If it belongs in the prompt, write under data: {_line(kept | {'input': name})}"
