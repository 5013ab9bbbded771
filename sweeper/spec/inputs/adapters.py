"""Reads and checks the config of an adapter that a study goes on from."""

import json
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.spec.settings import Model

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# With any of these, a layer's change is not the product of two matrices, or it is no linear layer.
_NOT_PLAIN = (
    "use_dora", "lora_bias", "target_parameters", "layer_replication", "alora_invocation_tokens", "arrow_config",
    "kasa_config", "use_bdlora", "velora_config", "monteclora_config",
)  # fmt: skip
# The values of `init_lora_weights` that are known to leave the base model's weights as they are.
_KEEPS_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT makes the same change to the base each time that it loads one of these. The others need data or chance.
_CHANGES_BASE_ON_LOADING = ("pissa", "olora", "loftq")


def is_adapter(folder: Path) -> bool:
    """Tells whether this is a local folder that holds an adapter, and no whole model."""
    return folder.is_absolute() and (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file()


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {folder / ADAPTER_CONFIG}: {error}.") from None


def check_joinable(name: str, config: dict[str, Any]) -> None:
    """Refuses an adapter that cannot be joined with the one that a trial trains."""
    feature = _feature_beyond_lora(config)
    if feature is not None:
        raise InputError(
            f"{name} uses {feature}, and only plain LoRA can be joined with another "
            "adapter. Merge it into its base, as sweeper export --merge does, and give that folder as model.name."
        )
    _check_base_is_kept(name, str(config.get("init_lora_weights", True)))


def _feature_beyond_lora(config: dict[str, Any]) -> str | None:
    """Names the first thing that the adapter has and plain LoRA does not, if there is one."""
    if config.get("peft_type") != "LORA":
        return str(config.get("peft_type"))
    for feature in _NOT_PLAIN:
        if config.get(feature):
            return feature
    if config.get("bias", "none") != "none":
        return "biases"
    return None


def _check_base_is_kept(name: str, initialisation: str) -> None:
    """Refuses an adapter whose initialisation changed the base model.

    PiSSA and its kind move a part of the base's weights into the adapter. On the plain base it would count twice.
    """
    kind = initialisation.lower()
    if kind in _KEEPS_BASE:
        return
    first_step = "Take the model as it was trained"
    if kind in _CHANGES_BASE_ON_LOADING:
        first_step = "Load it with PEFT"
    lines = [
        f"{name} was initialised by {initialisation} (init_lora_weights), so it fits only a base model that was "
        "changed in the same way.",
        f"{first_step}, call merge_and_unload(), save that with its tokenizer, and give the folder as model.name.",
    ]
    if kind != "loftq":
        lines.append("Or save it as plain LoRA, with save_pretrained's path_initial_model_for_weight_conversion.")
    raise InputError("\n  ".join(lines))


def as_base_and_adapter(model: Model, name: str, folder: Path) -> dict[str, Any]:
    """Returns the `model` settings that mean the same as an adapter's `name`."""
    config = read_config(folder)
    if model.adapter or model.revision or not config.get("base_model_name_or_path"):
        raise InputError(f"{name} is an adapter. Give it as model.adapter, and its base model as model.name.")
    return {"name": config["base_model_name_or_path"], "revision": config.get("revision"), "adapter": name}
