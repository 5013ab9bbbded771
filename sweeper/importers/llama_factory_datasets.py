"""Reads LLaMA-Factory's `dataset_info.json`, which says where each named dataset is and what its columns are."""

import difflib
import glob
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.errors import suggest
from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.importers.local_data import Source
from sweeper.importers.shared import datasets, sources
from sweeper.importers.shared.datasets import Dataset, RowFormat, cell, if_filled
from sweeper.spec.values import Count

_INFO_FILE = "dataset_info.json"
# What each key under `tags` names in a turn.
_TAGS = {
    "role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant",
    "system_tag": "system", "observation_tag": "tool", "function_tag": "call",
}  # fmt: skip
_CHAT: dict[str, Any] = {"format": "chat"}
_JOINED_DIFFERENTLY = "an empty line parts an instruction from its input, not a line break."


def read(draft: Draft, config: Config, is_text: bool) -> tuple[list[Dataset], list[Dataset]]:
    """Returns the datasets to train on, and those to evaluate on."""
    if not config.names("dataset", commas=True):
        raise config.error("dataset", f"is missing. Add it: the name in {_INFO_FILE} of the data to train on.")
    info = None
    if config.text("dataset_dir") != "ONLINE":
        info = Config.read(_find_info_file(config))

    def dataset_named(key: str, name: str) -> Dataset:
        if info is None:  # Each name is then a Hub id, with the default columns.
            row_format = _row_format(draft, replace(config, values={}), is_text)
            split = _first_rows(draft, config, "train", size=None)
            return Dataset(config, key, [sources.on_hub(config, key, name, split)], row_format)
        if not info.has(name):
            hint = suggest(name, difflib.get_close_matches(name, info.values)) or "Add it there."
            raise config.error(key, f"names {name}, which {info.document.name} does not have. {hint}")
        entry = info.section(name)
        dataset = Dataset(info, name, _sources(draft, config, entry), _row_format(draft, entry, is_text))
        draft.lose_unread(entry, harmless=r"(ms|om)_hub_url|file_sha1")
        return dataset

    train = [dataset_named("dataset", name) for name in config.names("dataset", commas=True)]
    evaluation = [dataset_named("eval_dataset", name) for name in config.names("eval_dataset", commas=True)]
    return train, evaluation


def _find_info_file(config: Config) -> Path:
    folder = config.text("dataset_dir", "data")
    if folder.startswith("REMOTE:"):
        raise config.error("dataset_dir", f"is on the Hub. Download its {_INFO_FILE}, and give that folder.")
    expected = config.path(f"{folder}/{_INFO_FILE}")
    for place in (expected, config.document.folder / _INFO_FILE):
        if place.is_file():
            return place.relative_to(Path.cwd()) if place.is_relative_to(Path.cwd()) else place
    raise config.error(
        config.first_written("dataset_dir", "dataset"),
        f"needs {expected}, which is not here. "
        f"Run this where LLaMA-Factory ran, or put {_INFO_FILE} beside the config.",
    )


def _sources(draft: Draft, config: Config, entry: Config) -> list[Source]:
    split = entry.text("split", "train")
    if hub_id := entry.text("hf_hub_url"):
        if entry.has("folder"):
            raise entry.error("folder", "picks files of a Hub dataset. Download them, and give them as file_name.")
        entry.skip("file_name")
        split = _first_rows(draft, config, split, size=None)
        return [sources.on_hub(entry, "hf_hub_url", hub_id, split, subset=entry.text("subset"))]
    for key in ("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"):
        if entry.has(key):
            raise entry.error(key, "is a source that sweeper cannot read. Save the rows, and give them as file_name.")
    file = entry.required("file_name", "the dataset's file, or else an hf_hub_url")
    path = Path(os.path.normpath(entry.document.folder / file))
    if config.has("max_samples"):
        split = _first_rows(draft, config, split, size=draft.data.sliceable_rows(str(path)))
    if "[" in split and path.is_dir():
        path = Path(glob.escape(str(path)), "*")  # LLaMA-Factory reads all of a folder's files as one split.
    return sources.in_files(draft, entry, "file_name", [path], split)


def _first_rows(draft: Draft, config: Config, split: str, size: int | None) -> str:
    """Returns the slice that `max_samples` leaves of a dataset, which has `size` rows if that is known."""
    max_samples = config.get("max_samples", Count)
    if max_samples is None or (size is not None and size <= max_samples):
        return split
    if "[" in split or "+" in split:
        draft.lose(config, "max_samples", f"it is not applied to the slice {split}. Narrow that slice in the spec.")
        return split
    return f"{split}[:{max_samples}]"


def _row_format(draft: Draft, entry: Config, is_text: bool) -> RowFormat:
    columns = entry.section("columns")
    tags = entry.section("tags")
    formatting = entry.text("formatting", "alpaca")
    has_pairs = draft.objective != "sft"
    columns.refuse({"images": "images", "videos": "videos", "audios": "audio"})
    if formatting not in ("alpaca", "sharegpt", "openai"):
        raise entry.cannot_train("formatting", f"rows as {formatting}", "It reads alpaca, sharegpt and openai.")
    if entry.switch("ranking") != has_pairs:
        raise entry.error("ranking", f"must be {str(has_pairs).lower()} for this stage. Change one of them.")
    for tag, kind in _TAGS.items():
        datasets.refuse_unusual_word(tags, tag, kind)
    extra_columns = _extra_columns(columns, has_pairs)
    if is_text:
        row_format = _text_format(columns)
    elif formatting == "alpaca":
        row_format = _alpaca_format(draft, columns, extra_columns, has_pairs)
    else:
        row_format = _conversation_format(columns, extra_columns, has_pairs)
    draft.lose_unread(columns)
    draft.lose_unread(tags)
    return row_format


def _extra_columns(columns: Config, has_pairs: bool) -> dict[str, str]:
    """Returns, by role, the columns that mean the same in every formatting."""
    extra = {}
    for role in ("system", "tools"):
        if column := columns.text(role):
            extra[role] = column
    if has_pairs:
        for role in ("chosen", "rejected"):
            extra[role] = columns.required(role, "that answer's column")
    return extra


def _text_format(columns: Config) -> RowFormat:
    prompt, query = _prompt_columns(columns)
    if query:
        return RowFormat({"format": "text", "template": {"text": _prompt_jinja(prompt, query)}})
    return RowFormat({"columns": {"text": prompt}})


def _conversation_format(columns: Config, extra_columns: dict[str, str], has_pairs: bool) -> RowFormat:
    turns = columns.text("messages", "conversations")
    role = "prompt" if has_pairs else "messages"
    exact = _CHAT | {"columns": {role: turns} | extra_columns}
    if turns not in ("messages", "conversations"):
        return RowFormat(exact)
    return RowFormat(exact, shared=_shared_settings(extra_columns))


def _alpaca_format(draft: Draft, columns: Config, extra_columns: dict[str, str], has_pairs: bool) -> RowFormat:
    prompt, query = _prompt_columns(columns)
    response = columns.text("response", "output")
    alpaca_columns = {"instruction": prompt}
    if query:
        alpaca_columns["input"] = query
    alpaca_columns |= extra_columns
    if not has_pairs:
        alpaca_columns["output"] = response
    if history := columns.text("history"):
        alpaca_columns["history"] = history
        draft.lose(columns, "history", f"beside a history, {_JOINED_DIFFERENTLY}")
        return RowFormat(_CHAT | {"columns": alpaca_columns}, shared=_shared_settings(alpaca_columns))
    # A template joins the instruction and its input exactly as LLaMA-Factory does.
    other_columns = extra_columns
    if not has_pairs:
        other_columns = {"completion": response} | extra_columns
    exact = _CHAT | {"columns": other_columns, "template": {"prompt": _prompt_jinja(prompt, query)}}
    return RowFormat(exact, shared=_shared_settings(alpaca_columns), lost_if_shared=_JOINED_DIFFERENTLY)


def _shared_settings(columns_by_role: dict[str, str]) -> dict[str, Any] | None:
    """Returns settings that name no columns. There are some only if each column is named after its role."""
    if all(role == column for role, column in columns_by_role.items()):
        return _CHAT
    return None


def _prompt_columns(columns: Config) -> tuple[str, str | None]:
    """Returns the one or two columns that make a prompt. Once `columns` is given, it has no defaults."""
    if not columns.values:
        return "instruction", "input"
    prompt = columns.text("prompt")
    query = columns.text("query")
    if prompt:
        return prompt, query
    if not query:
        raise columns.error("prompt", "is missing. Add it: once columns is given, LLaMA-Factory has no default.")
    return query, None


def _prompt_jinja(prompt: str, query: str | None) -> str:
    if not query:
        return cell(prompt)
    return cell(prompt) + if_filled(query, f"\n{cell(query)}")
