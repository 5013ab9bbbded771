"""LLaMA-Factory's `dataset_info.json`, which says where each named dataset is and what its columns are."""

import difflib
import glob
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweeper.errors import suggest
from sweeper.importers import datasets, sources
from sweeper.importers.config import Config
from sweeper.importers.conversion import Conversion, Source
from sweeper.importers.datasets import Dataset, Layout, cell, if_filled
from sweeper.spec.values import Count

_FILE = "dataset_info.json"
_TAGS = {"role": "role", "content": "content", "user": "user", "assistant": "assistant", "system": "system"}
_TAGS |= {"observation": "tool", "function": "call"}
_CHAT = {"format": "chat"}
_TEXT = {"format": "text"}
_JOINED = "an empty line parts an instruction from its input, not a line break."


def read(out: Conversion, config: Config, is_text: bool) -> tuple[list[Dataset], list[Dataset]]:
    """Those to train on, and those to evaluate on."""
    if not config.names("dataset", commas=True):
        raise config.error("dataset", f"is missing. Add it: the name in {_FILE} of the data to train on.")
    info = None if config.text("dataset_dir") == "ONLINE" else Config.read(_find(config))

    def named(key: str, name: str) -> Dataset:
        if info is None:
            layout = _layout(out, replace(config, values={}), is_text)
            split = _first_rows(out, config, "train", size=None)
            return Dataset(config, key, [sources.on_hub(config, key, name, split=split)], layout)
        if not info.has(name):
            hint = suggest(name, difflib.get_close_matches(name, info.values)) or "Add it there."
            raise config.error(key, f"names {name}, which {info.document.name} does not have. {hint}")
        entry = info.section(name)
        dataset = Dataset(info, name, _sources(out, config, entry), _layout(out, entry, is_text))
        out.lose_the_rest(entry, r"(ms|om)_hub_url|file_sha1")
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


def _sources(out: Conversion, config: Config, entry: Config) -> list[Source]:
    split = entry.text("split", "train")
    if hub := entry.text("hf_hub_url"):
        if entry.has("folder"):
            raise entry.error("folder", "picks files of a Hub dataset. Download them, and give them as file_name.")
        entry.skip("file_name")
        split = _first_rows(out, config, split, size=None)
        return [sources.on_hub(entry, "hf_hub_url", hub, config=entry.text("subset"), split=split)]
    for name in ("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"):
        if entry.has(name):
            raise entry.error(name, "is a source that sweeper cannot read. Save the rows, and give them as file_name.")
    file = entry.required("file_name", "the dataset's file, or else an hf_hub_url")
    path = Path(os.path.normpath(entry.document.folder / file))
    if config.has("max_samples"):
        split = _first_rows(out, config, split, out.given.size_of(str(path)))
    if "[" in split and path.is_dir():
        path = Path(glob.escape(str(path)), "*")  # It reads all of a folder's files as one split.
    return sources.in_files(out, entry, "file_name", [path], split)


def _first_rows(out: Conversion, config: Config, split: str, size: int | None) -> str:
    """Returns the slice that `max_samples` leaves of a dataset, which has `size` rows if that is known."""
    most = config.get("max_samples", Count)
    if most is None or (size is not None and size <= most):
        return split
    if "[" in split or "+" in split:
        out.lose(config, "max_samples", f"it is not applied to the slice {split}. Narrow that slice in the spec.")
        return split
    return f"{split}[:{most}]"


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
        layout = _text(columns)
    elif formatting == "alpaca":
        layout = _alpaca(out, columns, named, has_pairs)
    else:
        turns = columns.text("messages", "conversations")
        exact = _CHAT | {"columns": {"prompt" if has_pairs else "messages": turns} | named}
        layout = Layout(exact, _CHAT if turns in ("messages", "conversations") and _are_usual(named) else None)
    for section in (columns, tags):
        out.lose_the_rest(section)
    return layout


def _asked(columns: Config) -> tuple[str, str]:
    """Returns the columns that make a prompt, of which the second may be empty.

    Once `columns` is given, those that it leaves out are not read.
    """
    if not columns.values:
        return "instruction", "input"
    prompt = columns.text("prompt")
    query = columns.text("query")
    if prompt:
        return prompt, query
    if not query:
        raise columns.error("prompt", "is missing. Add it: once columns is given, LLaMA-Factory has no default.")
    return query, ""


def _joined(prompt: str, query: str) -> str:
    if not query:
        return cell(prompt)
    return cell(prompt) + if_filled(query, f"\n{cell(query)}")


def _text(columns: Config) -> Layout:
    prompt, query = _asked(columns)
    if query:
        return Layout(_TEXT | {"template": {"text": _joined(prompt, query)}})
    return Layout({"columns": {"text": prompt}})


def _alpaca(out: Conversion, columns: Config, named: dict[str, str], has_pairs: bool) -> Layout:
    prompt, query = _asked(columns)
    response = columns.text("response", "output")
    roles = {"instruction": prompt} | ({"input": query} if query else {}) | named
    roles |= {} if has_pairs else {"output": response}
    exact: dict[str, Any]
    if history := columns.text("history"):
        roles["history"] = history
        exact = _CHAT | {"columns": roles}
        out.lose(columns, "history", f"beside a history, {_JOINED}")
        return Layout(exact, _CHAT if _are_usual(roles) else None)
    asked = _joined(prompt, query)
    exact = _CHAT | {"columns": ({} if has_pairs else {"completion": response}) | named, "template": {"prompt": asked}}
    return Layout(exact, _CHAT if _are_usual(roles) else None, _JOINED)


def _are_usual(columns: dict[str, str]) -> bool:
    return all(role == column for role, column in columns.items())
