"""The config of an adapter that a study goes on from."""

import json
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.spec.settings import Model

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# With any of these, a layer's change is not the product of two matrices, or it is no linear layer.
_NOT_PLAIN = ("use_dora", "lora_bias", "target_parameters", "layer_replication", "alora_invocation_tokens")


def is_adapter(folder: Path) -> bool:
    return folder.is_absolute() and (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file()


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {folder / ADAPTER_CONFIG}: {error}.") from None


def check_joinable(name: str, config: dict[str, Any]) -> None:
    others = [each for each in _NOT_PLAIN if config.get(each)] + ["biases"] * (config.get("bias", "none") != "none")
    if others := others if config.get("peft_type") == "LORA" else [str(config.get("peft_type"))]:
        raise InputError(
            f"{name} uses {others[0]}, and only plain LoRA can be joined with another "
            "adapter. Merge it into its base, as sweeper export --merge does, and give that folder as model.name."
        )


def as_base_and_adapter(model: Model, name: str, folder: Path) -> dict[str, Any]:
    """The `model` settings that mean the same as an adapter's `name`."""
    config = read_config(folder)
    if model.adapter or model.revision or not config.get("base_model_name_or_path"):
        raise InputError(f"{name} is an adapter. Give it as model.adapter, and its base model as model.name.")
    return {"name": config["base_model_name_or_path"], "revision": config.get("revision"), "adapter": name}
