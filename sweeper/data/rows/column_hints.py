"""Suggests the line of YAML that names a file's columns. People paste it, so it is right or there is none."""

import json
import re
from collections.abc import Mapping
from typing import Any

from sweeper.data.labels import columns as label_columns
from sweeper.spec.objectives import SFT, TrainingObjective

# The words that a column's name may have.
_ID = r"ids?|idx|index|uuid|key|no|number|unnamed|split|date|time(stamp)?|url"
_PROMPT = r"prompts?|questions?|q|inputs?|in|instructions?|quer(y|ies)|problems?|source|src|requests?|articles?"
_ANSWER = r"completions?|answers?|a|outputs?|out|responses?|targets?|tgt|chosen|solutions?|summary|reply|labels?"
_UNWANTED = r"rejected|wrong|incorrect|negative|bad|non"
# What judges an answer gives it away, and is not known when a model is asked.
_JUDGEMENT = (
    r"scores?|ratings?|ranks?|rankings?|rewards?|margin|winner|better|safer|preference|preferred|votes?|upvotes?"
)
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", re.IGNORECASE)
_PLACE = re.compile(r"0|[1-9][0-9]*")  # a column's number, which YAML reads back as it is written


def for_unknown_format(fields: Mapping[str, Any], task: TrainingObjective = SFT) -> dict[str, str] | None:
    """Returns the `data.columns` for a row of no known format, if its columns leave no doubt."""
    if task.rows == "labels":
        return label_columns.by_content({name: cell for name, cell in fields.items() if not is_identifier(name)})
    if task is not SFT:
        return None
    names = [name for name in fields if name and _is_named_for_text(name)]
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


def what_to_write(columns: Mapping[str, str] | None, objective: str | None = None) -> str:
    """Returns the words that end a hint. `api/init/hints.py` turns them into options, and must match them."""
    places = []
    if objective:
        places.append(f"under train: objective: {objective}")
    if columns is not None:
        places.append(f"under data: {line_of(columns)}")
    return f"write {', and '.join(places)}"


def is_identifier(name: str) -> bool:
    return has_word(name, _ID)


def is_judgement(name: str) -> bool:
    return has_word(name, _JUDGEMENT)


def may_be_learnt(name: str, value: Any) -> bool:
    """Returns whether a cell has words that a model might be given or taught, unlike an id or a score."""
    has_words = isinstance(value, str) and bool(value.strip()) and not _NUMBER.fullmatch(value)
    return has_words and _is_named_for_text(name)


def has_word(name: str, pattern: str) -> bool:
    """Returns whether a word of the name matches. Words are parted by punctuation, or as in camelCase."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return any(re.fullmatch(pattern, word) for word in re.findall(r"[^\W_]+", spaced.lower()))


def _having(names: list[str], pattern: str) -> list[str]:
    return [name for name in names if has_word(name, pattern)]


def _is_named_for_text(name: str) -> bool:
    return not (is_identifier(name) or is_judgement(name) or has_word(name, _UNWANTED))


def _holds_turns(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def line_of(columns: Mapping[str, str]) -> str:
    entries = []
    for role, name in columns.items():
        is_word = name.isidentifier() and name.lower() not in ("true", "false", "null")
        if not is_word and not _PLACE.fullmatch(name):
            name = json.dumps(name, ensure_ascii=False)
        entries.append(f"{role}: {name}")
    return "columns: {" + ", ".join(entries) + "}"
