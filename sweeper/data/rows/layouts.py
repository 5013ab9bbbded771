"""Lists the sets of column names by which a file's format is recognised."""

from dataclasses import dataclass

from sweeper.data.labels.columns import usual_columns
from sweeper.data.rows.row import CHAT_COLUMNS
from sweeper.spec.objectives import RowKind


@dataclass(frozen=True)
class Layout:
    """Gives a format, and the column that holds each of its roles."""

    format: str
    columns: dict[str, str]


_SYSTEM = ("system", "system_prompt", "systeminstruction", "system_instruction")
_TOOLS = ("tools", "functions", "toolconfig", "tool_config")
# The roles that each format may also have, with the columns that fill them unless `data.columns` names others.
OPTIONAL: dict[str, dict[str, tuple[str, ...]]] = {
    "chat": {"system": _SYSTEM, "tools": _TOOLS, "keep": ()},
    "completion": {"system": _SYSTEM, "tools": _TOOLS, "input": ("context",), "keep": ()},
    "alpaca": {"input": ("input", "context"), "history": ("history",), "system": _SYSTEM, "keep": ()},
    "text": {"keep": ()},
    "preference": {"system": _SYSTEM, "tools": _TOOLS, "input": ("context",), "keep": ()},
    "classification": {"text_pair": ("text_pair",), "keep": ()},
}

_SURE_CHAT_COLUMNS = CHAT_COLUMNS[:3]
_VAGUE_CHAT_COLUMNS = CHAT_COLUMNS[3:]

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
]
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
    return layouts


def reference_role(format: str) -> str:
    return "output" if format == "alpaca" else "completion"


LAYOUTS: dict[RowKind, list[Layout]] = {
    "completions": _COMPLETION_LAYOUTS,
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
