"""Knows which columns hold a text and its label: by their usual names, or else by what one row has in them."""

import re
from collections.abc import Mapping
from typing import Any

from sweeper.data.rows.row import as_text

_TEXT_PAIRS = [
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question", "sentence"),
    ("question", "passage"),
    ("#1_string", "#2_string"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
]
_TEXTS = [
    "text", "sentence", "review", "content", "utterance", "tweet", "comment", "message", "question", "query", "input",
    "text_a", "comment_text", "review_text",
]  # fmt: skip
_LABELS = [
    "label", "labels", "category", "class", "intent", "sentiment", "topic", "target", "gold_label", "is_duplicate",
]  # fmt: skip
# These often stand beside a text that is meant for a language model.
WEAK_LABELS = ["score", "rating", "stars", "similarity", "relatedness_score", "quality", "tags", "categories"]
_LONGEST_NAME = 30  # characters


def usual_columns() -> list[dict[str, str]]:
    """Returns each set of columns by their roles, in order of preference."""
    sets = []
    for label in _LABELS + WEAK_LABELS:
        for first, second in _TEXT_PAIRS:
            sets.append({"text": first, "text_pair": second, "label": label})
        for text in _TEXTS:
            sets.append({"text": text, "label": label})
    return sets


def by_content(cells: Mapping[str, Any]) -> dict[str, str] | None:
    """Returns the columns by their roles, if one cell is a short word or a number, and one or two are longer texts."""
    texts = {name: as_text(cell) for name, cell in cells.items() if name}
    labels = [name for name, text in texts.items() if text is None or _is_one_word(text)]
    others = [name for name in texts if name not in labels]
    if len(labels) != 1 or len(others) not in (1, 2):
        return None
    if any(len(texts[name] or "") <= len(texts[labels[0]] or "") for name in others):
        return None
    return dict(zip(("text", "text_pair"), others, strict=False)) | {"label": labels[0]}


def _is_one_word(text: str) -> bool:
    return re.fullmatch(rf"[!-~]{{1,{_LONGEST_NAME}}}|\w{{1,4}}", text.strip()) is not None
