"""A config's datasets as sweeper's `data`: one way to read them all, and the rows that are held out."""

from dataclasses import dataclass, field
from typing import Any

from sweeper.importers.config import Amount, Config
from sweeper.importers.conversion import Conversion, Source

# The words of a conversation that sweeper knows without being told.
TURN_WORDS = {
    "role": ("role", "from", "speaker"),
    "content": ("content", "value", "text"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "system": ("system", "developer"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
    "call": ("function_call", "tool_call"),
}


@dataclass(frozen=True)
class Layout:
    """Settings under `data` that read a dataset's rows."""

    exact: dict[str, Any] = field(default_factory=dict)
    # Sources share their settings. These do without naming columns, if the dataset's are the usual ones,
    shared: dict[str, Any] | None = None
    difference: str = ""  # and this is then lost


@dataclass(frozen=True)
class Dataset:
    config: Config
    name: str  # the key that a message about it points at
    sources: list[Source]
    layout: Layout


def refuse_unusual_word(config: Config, name: str, kind: str) -> None:
    for word in config.names(name):
        if word.lower() not in TURN_WORDS[kind]:
            usual = ", ".join(TURN_WORDS[kind])
            raise config.error(name, f"is {word}, which sweeper does not read in a turn. Rename it to one of: {usual}.")


def cell(column: str) -> str:
    """Jinja for a row's value."""
    return f"{{{{ row[{column!r}] }}}}"


def if_filled(column: str, then: str, otherwise: str = "") -> str:
    condition = f"row[{column!r}] | default('')"
    return f"{{% if {condition} %}}{then}{'{% else %}' * bool(otherwise)}{otherwise}{{% endif %}}"


def carry_datasets(out: Conversion, train: list[Dataset], evaluation: list[Dataset]) -> None:
    out.set("data.train", [source for dataset in train for source in dataset.sources])
    if evaluation:
        out.set("data.eval", evaluation[0].sources[0])
        for dataset in evaluation[len(evaluation[0].sources) == 1 :]:
            out.lose(dataset.config, dataset.name, "trials are scored on one source, which is the first.")
    first, *others = used = [*train, *evaluation[:1]]
    settings = first.layout.exact
    if odd := next((dataset for dataset in others if dataset.layout.exact != settings), None):
        if first.layout.shared is None or any(each.layout.shared != first.layout.shared for each in others):
            raise odd.config.error(
                odd.name,
                f"is read in another way than {first.config.label(first.name)}, and a spec has one way for all its "
                "sources. Give them the same columns, or leave one out.",
            )
        settings = first.layout.shared
        for dataset in used:
            if dataset.layout.difference:
                out.lose(dataset.config, dataset.name, f"beside rows of another kind, {dataset.layout.difference}")
    for name, value in settings.items():
        out.set(f"data.{name}", value)
    if "format" not in settings and not {"messages", "text"} & {*settings.get("columns", ())}:
        out.set("data.format", "bare", "as the config's tool does; auto would use the model's chat template")


def carry_length(out: Conversion, max_length: int) -> None:
    """For a tool that cuts a longer row. Its own run may differ from one that cuts no answer."""
    out.set("data.max_length", max_length)
    out.set("data.too_long", "truncate", "as the config's tool does; auto would cut no answer")


def carry_held_out(out: Conversion, config: Config, name: str) -> None:
    """A share, or from 1 up a number of rows."""
    size = config.get(name, Amount, 0)
    if "data.eval" in out.settings:
        return
    if 0 < size < 1:
        out.set("data.eval", size)
    elif size and (rows := out.rows()):
        if size >= rows:
            raise config.error(name, f"holds out {size:g} rows, and there are only {rows:,}. Lower it.")
        out.set("data.eval", float(f"{size / rows:.6g}"), f"{size:,.0f} of {rows:,} rows")
    elif size:
        out.set("data.eval", 0.1)
        out.set("data.max_eval_examples", int(size))
        out.lose(config, name, "the data is not here to count, so data.eval holds out 10% of it.")
    else:
        out.set("data.eval", "auto", "the config has no eval set")
        out.assumed.append("The config has no eval set, so some of the rows are held out to score the trials.")
