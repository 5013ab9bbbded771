"""Puts a whole model that transformers has just saved back into the form in which its base was published.

transformers saves a config in its own version's terms. Version 4, which many servers run, ignores version 5's
`rope_parameters` without a word, and then computes with other positions.
"""

import json
from pathlib import Path
from typing import Any

from sweeper.models import checkpoints

Config = dict[str, Any]
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_LABEL_SETTINGS = ("id2label", "label2id", "problem_type")
# The weights are no longer quantised, and the other two name folders of whoever saved the base.
_DROPPED = ("quantization_config", "_name_or_path", "name_or_path")


def restore_base_form(folder: Path, base: Path, has_head: bool, dtype: str | None = None) -> None:
    """Replaces the config in `folder` with that of `base`, but for what training has changed.

    `dtype` is the type to load the weights in, if that is not the one that they were saved in.
    """
    saved = json.loads((folder / "config.json").read_bytes())
    dtype = dtype or saved["dtype"]
    config = json.loads((base / "config.json").read_bytes())
    if "text_config" in config and "text_config" not in saved:  # only the text model of this wrapper was loaded
        is_wrapped = not has_head and "quantization_config" not in config and _wrap_again(folder, base)
        if not is_wrapped:
            config = config["text_config"] | {name: saved[name] for name in ("model_type", "architectures")}
    _update_embeddings(config, saved)
    if has_head:
        _update_head(config, saved)
    if not config.keys() & {"dtype", "torch_dtype"}:
        config["torch_dtype"] = dtype  # every version reads this name
    _update_storage(config, dtype)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def dtype_of(folder: Path) -> str:
    """Returns the type of the weights in a folder that `restore_base_form` has seen to, as a spec names it."""
    config = json.loads((folder / "config.json").read_bytes())
    return _DTYPES[config.get("dtype") or config["torch_dtype"]]


def _text_part(config: Config) -> Config:
    part: Config = config.get("text_config") or config
    return part


def _update_embeddings(config: Config, saved: Config) -> None:
    """Copies the size of the vocabulary from `saved`, and whether the embeddings are now untied."""
    text = _text_part(config)
    saved_text = _text_part(saved)
    if "vocab_size" in saved_text:
        old_size = text.get("vocab_size")
        if old_size is not None and config.get("vocab_size") == old_size:  # a wrapper may repeat it
            config["vocab_size"] = saved_text["vocab_size"]
        text["vocab_size"] = saved_text["vocab_size"]
    # Training only ever unties. A saved True says nothing: version 5 writes it for every T5.
    if saved.get("tie_word_embeddings") is False:
        config["tie_word_embeddings"] = False
        if saved_text.get("tie_word_embeddings") is False:
            text["tie_word_embeddings"] = False
        if "scale_decoder_outputs" in config:  # a T5 that version 5 saved
            config["scale_decoder_outputs"] = saved["scale_decoder_outputs"]


def _update_head(config: Config, saved: Config) -> None:
    """Copies the head's architecture, its labels and its pad token from `saved`."""
    config["architectures"] = saved["architectures"]
    for name in ("num_labels", "_num_labels", *_LABEL_SETTINGS):
        config.pop(name, None)
    config.update({name: saved[name] for name in _LABEL_SETTINGS if name in saved})
    _text_part(config)["pad_token_id"] = _text_part(saved).get("pad_token_id")


def _update_storage(config: Config, dtype: str) -> None:
    """Makes a config, and each one inside it, describe unquantised weights in `dtype`."""
    for name in _DROPPED:
        config.pop(name, None)
    for name, value in config.items():
        if name in ("dtype", "torch_dtype"):
            config[name] = dtype
        elif name.endswith("_config") and isinstance(value, dict):
            _update_storage(value, dtype)


def _wrap_again(folder: Path, base: Path) -> bool:
    """Gives the text model its names in the wrapper, and adds the base's other parts. Returns whether the names fit."""
    tuned = checkpoints.tensors_in(folder)
    untuned = checkpoints.tensors_in(base)
    for prefix in ("", "language_model."):
        # A tied output layer may be stored in only one of the two, and the base's must never come back.
        if all(prefix + name in untuned for name in tuned if "lm_head" not in name):
            others = {name: tensor for name, tensor in untuned.items() if "lm_head" not in name}
            renamed = {prefix + name: tensor for name, tensor in tuned.items()}
            checkpoints.rewrite(folder, others | renamed)
            return True
    return False
