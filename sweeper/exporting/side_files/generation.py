"""Makes an export stop where its training answers did."""

import json
from pathlib import Path
from typing import Any

from sweeper.data.chat import templates
from sweeper.exporting.prompting import Prompting
from sweeper.models.model_files import ModelFiles


def write_stop_tokens(folder: Path, prompting: Prompting, base: ModelFiles | None) -> list[int]:
    """Writes the base's generation config with training's stop tokens first, and returns all of them.

    Some programs know only the tokenizer's end token, so a new end of a turn becomes that of `prompting.tokenizer`.
    """
    tokenizer = prompting.tokenizer
    known = []
    generation = {}
    if base:
        known = base.stop_tokens
        generation = _settings_of(base)
    stop_tokens = list(dict.fromkeys([*prompting.stop_tokens, *known]))
    generation |= {"eos_token_id": stop_tokens, "pad_token_id": tokenizer.pad_token_id}
    generation.pop("_from_model_config", None)  # or transformers would take the stop tokens from config.json again
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2), encoding="utf-8")

    has_new_end = prompting.chat is not None and stop_tokens[0] not in known
    if has_new_end and "eos_token" not in templates.source_of(tokenizer):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stop_tokens[0])
    return stop_tokens


def _settings_of(base: ModelFiles) -> dict[str, Any]:
    """Returns the base's generation config. Without one, the special tokens come from the model's config."""
    if base.generation_config:
        return base.generation_config
    config = (base.config.get("text_config") or {}) | base.config
    names = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id")
    return {name: config[name] for name in names if config.get(name) is not None}
