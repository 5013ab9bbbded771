"""Migrates a folder of tokens.

The tokens stay as they are, and what earlier releases worked out on each use is written down.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from sweeper import manifest
from sweeper.data import questions
from sweeper.data.chat import templates
from sweeper.data.chat.facts import QUESTION
from sweeper.data.prepared import Prepared, measure
from sweeper.data.tokens import token_files
from sweeper.migrations import staging
from sweeper.models import model_files
from sweeper.spec.settings import SPLITS, Spec


def migrate(path: Path, spec: Spec, sources: dict[str, Any]) -> None:
    """Migrates the folder at `path`. A damaged one is left so, to be made again from the data."""
    old = Prepared(path)
    if not staging.is_half_changed(path):
        if not _is_whole(old) or "stop_tokens" in old.summary_json():
            return
        staging.stage(path, lambda into: _write_changes(old, Prepared(into), spec, sources))
    staging.apply(path, old.save_manifest)


def _is_whole(old: Prepared) -> bool:
    if (old.path / manifest.NAME).exists():
        return old.is_whole()
    try:  # format 1 has no manifest
        summary = old.summary_json()
        for file in old.tokenizer.glob("*.json"):
            json.loads(file.read_bytes())
        measured = measure(old, [name for name in SPLITS if name in summary])
        return (old.tokenizer / "tokenizer_config.json").exists() and measured.items() <= summary.items()
    except (OSError, ValueError, LookupError, EOFError):
        return False


def _write_changes(old: Prepared, new: Prepared, spec: Spec, sources: dict[str, Any]) -> None:
    summary = old.summary_json()
    if summary.pop("tokenising", None):  # format 1b
        del summary["skips_template"]
        summary["stop_tokens"] = []
        if "chat" in summary:
            summary["stop_tokens"] = summary["chat"].pop("stop_tokens")
    else:
        summary |= _facts_of_format_1(old, new, spec)
        summary["named_after"] = sources  # for `recover_origin`
        _write_missing_files(old, new, spec.seed)
    summary["max_length"] = spec.built_in()[1].max_length
    new.summary_file.write_text(json.dumps(summary, indent=1), encoding="utf-8")


def _facts_of_format_1(old: Prepared, new: Prepared, spec: Spec) -> dict[str, Any]:
    model, data = spec.built_in()
    tokenizer = model_files.read_tokenizer(old.tokenizer, model)
    split = old.split("eval")
    last_targets = {int(split[row].ids[split[row].mask][-1]) for row in range(min(len(split), 32))}
    facts = {
        "stop_tokens": sorted(last_targets & set(tokenizer.added_tokens_decoder)),
        "trained_tokens": tokenizer.convert_tokens_to_ids(model.added_tokens),
    }
    if "chat" in old.summary_json()["format"]:
        # It added BOS and the date outside the template, where nobody who serves the model would.
        templates.settle(tokenizer, {}, data.add_special_tokens)
        tokenizer.save_pretrained(new.tokenizer)
        messages = [{"role": "user", "content": QUESTION}]
        facts["chat"] = {"answer_lead": None, "messages": messages, "systems_vary": False, "has_tools": False}
    return facts


def _write_missing_files(old: Prepared, new: Prepared, seed: int) -> None:
    """Marks the answers' sizes and the prompts, which were not kept, as unknown. They are then decoded from tokens."""
    for index in old.path.glob("*.index"):
        if not index.with_suffix(".extra").exists():
            unknown = np.full(len(token_files.read_index(index)), -1, "<i8")
            (new.path / f"{index.stem}.extra").write_bytes(unknown.tobytes())
    for name in ("eval", "test"):
        if name in old.summary_json() and not old.questions_file(name).exists():
            split = old.split(name)
            with new.questions_file(name).open("w", encoding="utf-8") as file:
                for row in questions.asking_order(len(split), seed):
                    file.write(json.dumps([row, None, split.answer(row), {}]) + "\n")
