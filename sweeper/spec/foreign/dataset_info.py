"""LLaMA-Factory's `dataset_info.json`, which says where each named dataset is and what its columns are."""

import difflib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.errors import suggest
from sweeper.spec.foreign import datasets
from sweeper.spec.foreign.config import Config
from sweeper.spec.foreign.conversion import Conversion, Source
from sweeper.spec.foreign.datasets import Dataset, Layout, cell, if_filled

_FILE = "dataset_info.json"
_TAGS = {"role": "role", "content": "content", "user": "user", "assistant": "assistant", "system": "system"}
_TAGS |= {"observation": "tool", "function": "call"}
_CHAT = {"format": "chat"}
_JOINED = "an empty line parts an instruction from its input, not a line break."


def read(out: Conversion, config: Config, is_text: bool) -> tuple[list[Dataset], list[Dataset]]:
    """Those to train on, and those to evaluate on."""
    if not config.names("dataset", commas=True):
        raise config.error("dataset", f"is missing. Add it: the name in {_FILE} of the data to train on.")
    info = None if config.text("dataset_dir") == "ONLINE" else Config.read(_find(config))

    def named(key: str, name: str) -> Dataset:
        if info is None:
            layout = _layout(out, replace(config, values={}), is_text)
            return Dataset(config, key, [datasets.on_hub(config, key, name)], layout)
        if not info.has(name):
            hint = suggest(name, difflib.get_close_matches(name, info.values)) or "Add it there."
            raise config.error(key, f"names {name}, which {info.document.name} does not have. {hint}")
        entry = info.section(name)
        dataset = Dataset(info, name, [_source(out, entry)], _layout(out, entry, is_text))
        out.lose_the_rest(entry, r"(ms|om)_hub_url|file_sha1", {"split": "train"})
        return dataset

    train, evaluation = ([named(key, name) for name in config.names(key, True)] for key in ("dataset", "eval_dataset"))
    return train, evaluation


def _find(config: Config) -> Path:
    folder = config.text("dataset_dir", "data")
    if folder.startswith("REMOTE:"):
        raise config.error("dataset_dir", f"is on the Hub. Download its {_FILE}, and give that folder.")
    places = [config.path(f"{folder}/{_FILE}"), config.document.folder / _FILE]
    for place in places:
        if place.is_file():
            return place.relative_to(Path.cwd()) if place.is_relative_to(Path.cwd()) else place
    raise config.error(
        "dataset_dir" if config.has("dataset_dir") else "dataset",
        f"needs {places[0]}, which is not here. Run this where LLaMA-Factory ran, or put {_FILE} beside the config.",
    )


def _source(out: Conversion, entry: Config) -> Source:
    if hub := entry.text("hf_hub_url"):
        if entry.has("folder"):
            raise entry.error("folder", "picks files of a Hub dataset. Download them, and give them as file_name.")
        entry.skip("file_name")
        return datasets.on_hub(entry, "hf_hub_url", hub, config=entry.text("subset"), split=entry.text("split"))
    for name in ("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"):
        if entry.has(name):
            raise entry.error(name, "is a source that sweeper cannot read. Save the rows, and give them as file_name.")
    file = entry.required("file_name", "the dataset's file, or else an hf_hub_url")
    return datasets.local(out, entry, "file_name", Path(os.path.normpath(entry.document.folder / file)))


def _layout(out: Conversion, entry: Config, is_text: bool) -> Layout:
    columns, tags, formatting = entry.section("columns"), entry.section("tags"), entry.text("formatting", "alpaca")
    columns.refuse({"images": "images", "videos": "videos", "audios": "audio"})
    if formatting not in ("alpaca", "sharegpt", "openai"):
        raise entry.cannot_train("formatting", f"rows as {formatting}", "It reads alpaca, sharegpt and openai.")
    if entry.switch("ranking") != (has_pairs := out.objective != "sft"):
        raise entry.error("ranking", f"must be {str(has_pairs).lower()} for this stage. Change one of them.")
    for tag, kind in _TAGS.items():
        datasets.refuse_unusual_word(tags, f"{tag}_tag", kind)
    named = {role: columns.text(role) for role in ("system", "tools") if columns.has(role)}
    if has_pairs:
        named |= {role: columns.required(role, "that answer's column") for role in ("chosen", "rejected")}
    if is_text:
        layout = Layout({"columns": {"text": columns.text("prompt", "instruction")}, "too_long": "split"})
    elif formatting == "alpaca":
        layout = _alpaca(out, columns, named, has_pairs)
    else:
        turns = columns.text("messages", "conversations")
        exact = _CHAT | {"columns": {"prompt" if has_pairs else "messages": turns} | named}
        layout = Layout(exact, _CHAT if turns in ("messages", "conversations") and _are_usual(named) else None)
    for section in (columns, tags):
        out.lose_the_rest(section)
    return layout


def _alpaca(out: Conversion, columns: Config, named: dict[str, str], has_pairs: bool) -> Layout:
    """A query column that `columns` leaves out is not read."""
    prompt, query = columns.text("prompt", "instruction"), columns.text("query", "" if columns.values else "input")
    response = columns.text("response", "output")
    roles = {"instruction": prompt} | ({"input": query} if query else {}) | named
    roles |= {} if has_pairs else {"output": response}
    exact: dict[str, Any]
    if history := columns.text("history"):
        roles["history"] = history
        exact = _CHAT | {"columns": roles}
        out.lose(columns, "history", f"beside a history, {_JOINED}")
        return Layout(exact, _CHAT if _are_usual(roles) else None)
    asked = cell(prompt) + (if_filled(query, f"\n{cell(query)}") if query else "")
    exact = _CHAT | {"columns": ({} if has_pairs else {"completion": response}) | named, "template": {"prompt": asked}}
    return Layout(exact, _CHAT if _are_usual(roles) else None, _JOINED)


def _are_usual(columns: dict[str, str]) -> bool:
    return all(role == column for role, column in columns.items())
