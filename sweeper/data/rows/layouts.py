"""Lists the sets of column names by which a file's format is recognised."""

import itertools
from dataclasses import dataclass

from sweeper.data.labels.columns import usual_columns
from sweeper.data.rows.row import CHAT_COLUMNS
from sweeper.spec.objectives import RowKind


@dataclass(frozen=True)
class Layout:
    """Gives a format, and the column that holds each of its roles."""

    format: str
    columns: dict[str, str]
    is_sure: bool = True  # whether the names alone tell the kind of row. A column `output` may hold one text or a list


_SYSTEM = ("system", "system_prompt", "systeminstruction", "system_instruction")
_TOOLS = ("tools", "functions", "toolconfig", "tool_config")
_ALIASES = ("answer_aliases",)
# The roles that say which of two answers is better, each in its own way.
VERDICT_ROLES = ("winner", "winner_from_0", "winner_from_1", "margin")
_JUDGING = dict.fromkeys((*VERDICT_ROLES, "score_a", "score_b", "scores", "ranks"), ())
# The roles that each format may also have, with the columns that fill them unless `data.columns` names others.
OPTIONAL: dict[str, dict[str, tuple[str, ...]]] = {
    "chat": {"system": _SYSTEM, "tools": _TOOLS, "keep": ()},
    "completion": {"system": _SYSTEM, "tools": _TOOLS, "input": ("context",), "keep": (), "answers": _ALIASES},
    "alpaca": {"input": ("input", "context"), "history": ("history",), "system": _SYSTEM, "keep": (), **_JUDGING},
    "text": {"keep": ()},
    "preference": {"system": _SYSTEM, "tools": _TOOLS, "input": ("context",), "keep": (), **_JUDGING},
    "classification": {"text_pair": ("text_pair",), "keep": ()},
}

_SURE_CHAT_COLUMNS = CHAT_COLUMNS[:3]
_VAGUE_CHAT_COLUMNS = CHAT_COLUMNS[3:]

# The columns whose list is likely to hold right answers alone, and those whose list may as well be a ranking.
RIGHT_ANSWERS = ("answer", "answers", "golden_answers", "gold_answers", "possible_answers", "references", "targets")
_CANDIDATES = ("completions", "responses", "outputs", "generations", "candidates")
ANSWER_LISTS = (*_CANDIDATES, *RIGHT_ANSWERS[1:])

# In order of preference: many chat and Alpaca datasets also carry a prompt or a rendered text column.
_COMPLETION_LAYOUTS = [
    *(Layout("chat", {"messages": name}) for name in _SURE_CHAT_COLUMNS),
    Layout("completion", {"prompt": "prompt", "completion": "completion"}),
    Layout("alpaca", {"instruction": "instruction", "output": "output"}),
    Layout("alpaca", {"instruction": "instruction", "output": "response"}),
    Layout("completion", {"prompt": "question", "completion": "answer"}),
    Layout("completion", {"prompt": "prompt", "completion": "response"}),
    Layout("completion", {"prompt": "question", "completion": "response"}),
    Layout("completion", {"prompt": "input", "completion": "output"}),
    Layout("completion", {"prompt": "input", "completion": "target"}),
    Layout("text", {"text": "text"}),
    *(Layout("chat", {"messages": name}) for name in _VAGUE_CHAT_COLUMNS),
]

_PAIR_ANSWERS = [
    {"chosen": "chosen", "rejected": "rejected"},
    {"chosen": "preferred_output", "rejected": "non_preferred_output"},
    {"chosen": "chosen_response", "rejected": "rejected_response"},
    {"chosen": "response_chosen", "rejected": "response_rejected"},
    {"chosen": "accepted", "rejected": "rejected"},
    {"chosen": "chosen_messages", "rejected": "rejected_messages"},
    {"chosen": "messages_chosen", "rejected": "messages_rejected"},
    {"chosen": "chosen_conversation", "rejected": "rejected_conversation"},
    {"chosen": "chosen_answer", "rejected": "rejected_answer"},
    {"chosen": "response_j", "rejected": "response_k"},  # Stack Exchange's pairs
]
# Two answers that another column judges are named by one of these words and one of these endings.
_JUDGED_WORDS = ("response", "answer", "output", "completion", "conversation", "summary")
_JUDGED_ENDINGS = (("_a", "_b"), ("_0", "_1"), ("_1", "_2"), ("0", "1"), ("1", "2"))
_RANKED_LISTS = (*_CANDIDATES, "answers", "output", "response", "completion", "answer")
_PAIR_PROMPTS = [
    Layout("preference", {"prompt": "prompt"}),
    Layout("alpaca", {"instruction": "instruction"}),
    *(Layout("preference", {"prompt": name}) for name in ("question", "input", "query", *_SURE_CHAT_COLUMNS)),
    Layout("preference", {"prompt": "context"}),
    Layout("preference", {}),  # the prompt is the answers' shared beginning
]


def _pair_layouts() -> list[Layout]:
    layouts = []
    for answers in _PAIR_ANSWERS:
        for prompt in _PAIR_PROMPTS:
            layouts.append(Layout(prompt.format, prompt.columns | answers))
    return layouts + _judged_layouts() + _ranked_layouts()


def _judged_layouts() -> list[Layout]:
    shp = {"prompt": "history", "answer_a": "human_ref_a", "answer_b": "human_ref_b"}
    layouts = [Layout("preference", shp, is_sure=False)]
    for word, (first, second) in itertools.product(_JUDGED_WORDS, _JUDGED_ENDINGS):
        answers = {"answer_a": word + first, "answer_b": word + second}
        layouts += [Layout(prompt.format, prompt.columns | answers, is_sure=False) for prompt in _PAIR_PROMPTS]
    return layouts


def _ranked_layouts() -> list[Layout]:
    lists = [{"answers": name} for name in _RANKED_LISTS] + [{"ranked": "ranked_answers"}]
    prompts = [prompt for prompt in _PAIR_PROMPTS if prompt.columns]
    return [Layout(prompt.format, prompt.columns | answers, is_sure=False) for answers in lists for prompt in prompts]


def _answer_list_layouts() -> list[Layout]:
    layouts = []
    for name in ANSWER_LISTS:
        layouts.append(Layout("completion", {"prompt": "prompt", "answers": name}))
        layouts.append(Layout("alpaca", {"instruction": "instruction", "answers": name}))
        for prompt in ("question", "query", "input"):
            layouts.append(Layout("completion", {"prompt": prompt, "answers": name}))
    return layouts


def _prompt_layouts() -> list[Layout]:
    """Returns each place for a prompt twice: with a column for its reference, and alone."""
    prompts = [
        Layout("completion", {"prompt": "prompt"}),
        *(Layout("chat", {"messages": name}) for name in _SURE_CHAT_COLUMNS),
        Layout("alpaca", {"instruction": "instruction"}),
        *(Layout("completion", {"prompt": name}) for name in ("question", "problem", "query", "input")),
    ]
    layouts = []
    for prompt in prompts:
        role = reference_role(prompt.format)
        layouts += [Layout(prompt.format, prompt.columns | {role: role}), prompt]
        layouts.append(Layout(prompt.format, prompt.columns | {"answers": "answers"}))  # if the spec names it
    return layouts


def reference_role(format: str) -> str:
    return "output" if format == "alpaca" else "completion"


LAYOUTS: dict[RowKind, list[Layout]] = {
    "completions": _COMPLETION_LAYOUTS + _answer_list_layouts(),
    "pairs": _pair_layouts(),
    "labels": [Layout("classification", columns) for columns in usual_columns()],
    "prompts": _prompt_layouts(),
}


def formats_for(setting: str) -> set[str]:
    """Returns the formats that a file may have under this value of `data.format`."""
    if setting in ("auto", "bare"):
        return set(OPTIONAL)
    if setting == "chat":
        return set(OPTIONAL) - {"text"}
    if setting == "preference":
        return {"preference", "alpaca"}
    return {setting}
