"""Chooses a first reward for a fitted `grpo` spec, by what its references look like."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files

_MATHEMATICAL = re.compile(r"####|\\boxed|\\frac|\A[-+$(\s]*\d[\d\s.,/^*+()%-]*\Z")
_FILE = "rewards.py"


@dataclass(frozen=True)
class FirstReward:
    name: str
    entry: str  # under `metrics`, with a comment
    files: dict[str, str] = field(default_factory=dict)  # to be written beside the spec


def for_references(references: Sequence[str]) -> FirstReward:
    if not all(references):
        example = (files("sweeper") / "quickstart" / "grpo" / _FILE).read_text(encoding="utf-8")
        comment = "an example, since the rows have no references: write your own checker in its place"
        return FirstReward("brief", f"{{reward: {_FILE}:brief}}   # {comment}", {_FILE: example})
    mathematical = sum(bool(_MATHEMATICAL.search(text)) for text in references)
    if 2 * mathematical > len(references):
        return FirstReward("solved", "{kind: math}   # the final answer equals the reference's")
    return FirstReward("overlap", "{kind: token_f1}   # words shared with the reference")
