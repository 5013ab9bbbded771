"""Exports a LoRA adapter. Only plain LoRA on linear layers means the same to PEFT, vLLM and llama.cpp."""

import json
import math
import shutil
from pathlib import Path

from safetensors import safe_open

from sweeper.exporting.interface import Exported, Request
from sweeper.exporting.side_files import write_side_files
from sweeper.models.model_files import ModelFiles
from sweeper.spec.inputs.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_config

# By the setting in PEFT's config.
_NOT_SERVED = {
    "trainable_token_indices": "trained token embeddings",
    "modules_to_save": "whole layers",
    "use_dora": "DoRA's magnitudes",
    "target_parameters": "changes to a mixture's experts",
}


def write(request: Request) -> Exported:
    choice = request.choice
    model, _ = choice.variant.spec.built_in()
    shutil.copyfile(choice.weights / ADAPTER_WEIGHTS, request.folder / ADAPTER_WEIGHTS)
    _write_config(choice.weights, request.folder, model.name)
    usage = write_side_files(choice, request.base, request.folder, request.name, is_adapter=True)
    return Exported(description="A LoRA adapter for", library="peft", usage=usage)


def reason_to_merge(weights: Path, base: ModelFiles | None) -> str | None:
    """Returns why this adapter cannot be exported as one, if it cannot."""
    config = read_config(weights)
    if config["task_type"] == "SEQ_CLS":
        return "an adapter has no place for a head's labels"
    for setting, what in _NOT_SERVED.items():
        if config.get(setting):
            return f"not all servers load an adapter with {what}"
    names = safe_open(weights / ADAPTER_WEIGHTS, "np").keys()
    if any(map(_is_beyond_plain_lora, names)):
        return "not all servers load an adapter on the embeddings or the output layer"
    if base and "text_config" in base.config and not any("language_model" in name for name in names):
        return "it names the layers of the text model alone, which a server would not find in the multimodal base"
    return None


def _is_beyond_plain_lora(tensor_name: str) -> bool:
    """Tells whether it adapts the embeddings or the output layer, which PEFT saves whole beside the two matrices."""
    return ".lm_head." in tensor_name or not tensor_name.endswith((".lora_A.weight", ".lora_B.weight"))


def _write_config(weights: Path, folder: Path, base_name: str) -> None:
    config = read_config(weights)
    config["base_model_name_or_path"] = base_name  # a local base may have moved since the trial
    if config.get("use_rslora"):  # llama.cpp always divides alpha by the rank, so alpha carries the whole scale
        config["lora_alpha"] *= math.sqrt(config["r"])
        config["use_rslora"] = False
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
