"""Makes a folder of weights usable by itself: whole, readable by others, and prompting and stopping as trained."""

import contextlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sweeper.data import models
from sweeper.data.chat import templates
from sweeper.data.chat.facts import QUESTION
from sweeper.data.prepared import Prepared
from sweeper.errors import InputError, RunError
from sweeper.results.snippet import Usage
from sweeper.session.inputs import locate_model, quiet_libraries
from sweeper.store.records import StudyRecord


def check_weights(folder: Path, mend: str) -> None:
    index = folder / "model.safetensors.index.json"
    shards = set(json.loads(index.read_text())["weight_map"].values()) if index.is_file() else set()
    files = {*(folder / name for name in shards), *folder.glob("*.safetensors")}
    for file in sorted(files) or [folder / "adapter_model.safetensors"]:
        try:
            safe_open(file, "np")  # it compares the file's size with what its header lists
        except (SafetensorError, OSError) as error:
            raise RunError(f"{file} is damaged or missing ({error}). {mend}") from None


def finish(folder: Path, record: StudyRecord, name: str) -> tuple[Usage, dict[str, Any]]:
    """Writes the stop tokens into `folder`. Returns how to use it under `name`, and what is known of its chats."""
    model, data = record.spec.built_in()
    prepared = Prepared(record.folder.data / (record.data or ""))
    summary: dict[str, Any] = prepared.summary() if prepared.summary_file.exists() else {"format": data.format}
    if head := summary.get("head"):
        with quiet_libraries():
            opening = _opening(models.read_tokenizer(folder, model), data.add_special_tokens is not False, False)
        said = summary.get("chat", {})
        return Usage(name, False, False, summary["format"], [], said.get("messages"), opening, {}, head), said
    generation, encoder_decoder = dict[str, Any](), bool(summary.get("encoder_decoder"))
    base_config: dict[str, Any] = {}
    with quiet_libraries():
        tokenizer = models.read_tokenizer(folder, model)
        with contextlib.suppress(InputError):  # an adapter can be exported without its base model at hand
            base = locate_model(record.spec, record)
            generation, base_config = base.generation_config | {"eos_token_id": base.stop_tokens}, base.config
    stops = prepared.stop_tokens(tokenizer) if prepared.summary_file.exists() else [tokenizer.eos_token_id]
    if (file := folder / "generation_config.json").exists():
        generation = json.loads(file.read_text(encoding="utf-8")) | {"eos_token_id": generation.get("eos_token_id")}
    known = generation.get("eos_token_id") or []
    generation |= {"eos_token_id": list(dict.fromkeys([*stops, *known])), "pad_token_id": tokenizer.pad_token_id}
    generation.pop("_from_model_config", None)  # or transformers would take the stop tokens from config.json again
    file.write_text(json.dumps(generation, indent=2), encoding="utf-8")

    if (adapter := folder / "adapter_config.json").exists():  # a local base may have moved since the trial
        config = json.loads(adapter.read_text(encoding="utf-8")) | {"base_model_name_or_path": model.name}
        adapter.write_text(json.dumps(config, indent=2), encoding="utf-8")

    chat = summary.get("chat")
    if chat is None and "chat" in summary["format"]:  # format 1 added BOS and the date outside the template
        templates.settle(tokenizer, {}, data.add_special_tokens)
        chat = {"messages": [{"role": "user", "content": QUESTION}]}
    if (
        summary["format"] in ("chat", "preference")
        and chat
        and stops[0] not in known
        and "eos_token" not in templates.source_of(tokenizer)
    ):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])  # for programs that look only there
    if chat:
        tokenizer.save_pretrained(folder)
    usage = Usage(
        name,
        adapter.exists(),
        encoder_decoder,
        summary["format"],
        generation["eos_token_id"],
        chat["messages"] if chat else None,
        _opening(tokenizer, data.add_special_tokens is not False, encoder_decoder),
        base_config,
    )
    return usage, chat or {}


def _opening(tokenizer: Any, adds_special_tokens: bool, encoder_decoder: bool) -> str | None:
    leading = templates.leading_ids(tokenizer) if adds_special_tokens else []
    trained = leading + tokenizer("a", add_special_tokens=False)["input_ids"]
    trained += [tokenizer.eos_token_id] * (encoder_decoder and adds_special_tokens)
    return None if tokenizer("a")["input_ids"] == trained else "".join(tokenizer.convert_ids_to_tokens(leading))
