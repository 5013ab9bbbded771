"""Carries over a config's datasets as sweeper's `data`: one way to read them all, and the rows that are held out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from sweeper.importers.config import Config, NonNegative
from sweeper.importers.draft import Draft
from sweeper.importers.local_data import Source
from sweeper.spec.values import Whole

MaxLength = Annotated[Whole, Field(ge=2)]

# The words of a conversation that sweeper knows without being told.
_TURN_WORDS = {
    "role": ("role", "from", "speaker"),
    "content": ("content", "value", "text"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "system": ("system", "developer"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
    "call": ("function_call", "tool_call"),
}


@dataclass(frozen=True)
class RowFormat:
    """The settings under `data` that read a dataset's rows.

    A spec's sources share their settings. Where datasets differ in their `exact` ones, each falls back on `shared`.
    Those name no columns, so a dataset has them only if its columns are the usual ones.
    """

    exact: dict[str, Any] = field(default_factory=dict)
    shared: dict[str, Any] | None = None
    lost_if_shared: str | None = None


@dataclass(frozen=True)
class Dataset:
    config: Config
    key: str  # what a message about the dataset points at
    sources: list[Source]
    row_format: RowFormat


def refuse_unusual_word(config: Config, key: str, kind: str) -> None:
    """Raises if the config names a turn's field or role by a word that sweeper would not recognise."""
    for word in config.names(key):
        if word.lower() not in _TURN_WORDS[kind]:
            usual = ", ".join(_TURN_WORDS[kind])
            raise config.error(key, f"is {word}, which sweeper does not read in a turn. Rename it to one of: {usual}.")


def cell(column: str) -> str:
    """Returns Jinja for a row's value in a column."""
    return f"{{{{ row[{column!r}] }}}}"


def if_filled(column: str, then: str, otherwise: str | None = None) -> str:
    """Returns Jinja that gives `then` if a row has a value in the column."""
    jinja = f"{{% if row[{column!r}] | default('') %}}{then}"
    if otherwise:
        jinja += "{% else %}" + otherwise
    return jinja + "{% endif %}"


def carry_datasets(draft: Draft, train: list[Dataset], evaluation: list[Dataset]) -> None:
    """Sets the sources to train and to evaluate on, and the settings that read their rows."""
    train_sources = []
    for dataset in train:
        train_sources.extend(dataset.sources)
    draft.set("data.train", train_sources)
    if evaluation:
        _carry_eval_source(draft, evaluation)
    settings = _settings_for_all(draft, [*train, *evaluation[:1]])
    for name, value in settings.items():
        draft.set(f"data.{name}", value)
    roles = settings.get("columns", {})
    if "format" not in settings and "messages" not in roles and "text" not in roles:
        draft.set("data.format", "bare", "as the config's tool does; auto would use the model's chat template")


def carry_given_data(draft: Draft, config: Config, replaced_keys: Sequence[str]) -> list[str] | None:
    """Puts --data in place of the keys that name the config's data, which are not looked at.

    Returns the data's columns if they are known. The roles that --columns names count among them.
    """
    assert draft.given_data is not None
    source = draft.given_data.source
    draft.set("data.train", [source])
    draft.set("data.columns", draft.given_data.columns)
    config.skip(*replaced_keys)
    replaced = ", ".join(key for key in replaced_keys if config.has(key)) or "the config's data"
    draft.assume(f"--data replaces {replaced}. Its rows are read as sweeper reads any, which sweeper data shows.")
    return [*draft.given_data.columns, *(draft.data.columns(source) or [])] or None


def _carry_eval_source(draft: Draft, evaluation: list[Dataset]) -> None:
    first, *incomplete = evaluation
    draft.set("data.eval", first.sources[0])
    if len(first.sources) > 1:
        incomplete.insert(0, first)
    for dataset in incomplete:
        draft.lose(dataset.config, dataset.key, "trials are scored on one source, which is the first.")


def _settings_for_all(draft: Draft, datasets: list[Dataset]) -> dict[str, Any]:
    """Returns the settings under `data` that read every dataset's rows, or raises if there are none."""
    first = datasets[0]
    differing = [dataset for dataset in datasets if dataset.row_format.exact != first.row_format.exact]
    if not differing:
        return first.row_format.exact
    shared = first.row_format.shared
    if shared is None or any(dataset.row_format.shared != shared for dataset in datasets):
        raise differing[0].config.error(
            differing[0].key,
            f"is read in another way than {first.config.label(first.key)}, and a spec has one way for all its "
            "sources. Give them the same columns, or leave one out.",
        )
    for dataset in datasets:
        if dataset.row_format.lost_if_shared:
            draft.lose(dataset.config, dataset.key, f"beside rows of another kind, {dataset.row_format.lost_if_shared}")
    return shared


def set_truncation(draft: Draft, max_length: int) -> None:
    """Cuts longer rows as the tool did, since its run may differ from one that cuts no answer."""
    draft.set("data.max_length", max_length)
    draft.set("data.too_long", "truncate", "as the config's tool does; auto would cut no answer")


def carry_held_out(draft: Draft, config: Config, key: str) -> None:
    """Holds out rows for `data.eval`, unless it has a source. The key is a share, or from 1 up a number of rows."""
    size = config.get(key, NonNegative, 0)
    if "data.eval" in draft.settings:
        return
    if size == 0:
        owner = "--data" if draft.given_data else "The config"
        draft.set("data.eval", "auto", f"{owner.lower()} has no eval set")
        draft.assume(f"{owner} has no eval set, so some of the rows are held out to score the trials.")
        return
    if size < 1:
        draft.set("data.eval", size)
        return
    rows = draft.row_count()
    if draft.given_data and not (rows and size < rows / 2):
        draft.set("data.eval", "auto")
        draft.lose(config, key, "it counts rows of the config's own data, so a share of --data is held out.")
    elif not rows:
        draft.set("data.eval", 0.1)
        draft.set("data.max_eval_examples", int(size))
        why = f"the data is not here to count, so data.eval holds out 10% of it. Set it to {size:g} over its rows."
        draft.lose(config, key, why)
    elif size < rows:
        draft.set("data.eval", float(f"{size / rows:.6g}"), f"{size:,.0f} of {rows:,} rows")
    else:
        raise config.error(key, f"holds out {size:g} rows, and there are only {rows:,}. Lower it.")
