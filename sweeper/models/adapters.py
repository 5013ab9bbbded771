"""Finds the adapter that a study goes on from. The study keeps a copy with its tokens."""

import hashlib
import shutil
from pathlib import Path

import huggingface_hub as hub

from sweeper.errors import InputError, redact
from sweeper.spec.inputs.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, check_joinable, read_config

_TOKENIZER_FILES = ["token*", "*.jinja", "*tokens*.json", "vocab.*", "merges.txt", "*.model"]


def locate(name: str) -> Path:
    """Returns the adapter's folder, after downloading it if it is on the Hub. Refuses one that cannot be continued."""
    folder = Path(name) if name.startswith("/") else _download(name)
    check_joinable(name, read_config(folder))
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{name} has no {ADAPTER_WEIGHTS}. Load it with PEFT, and save it again.")
    return folder


def _download(name: str) -> Path:
    wanted = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *_TOKENIZER_FILES]
    try:
        commit = Path(hub.hf_hub_download(name, ADAPTER_CONFIG)).parent.name
        return Path(hub.snapshot_download(name, revision=commit, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:  # HTTP, validation and offline errors share no base class
        reason = redact(str(error.__cause__ or error)).strip().splitlines()[0]
        raise InputError(f"Cannot get the adapter {name}: {reason}\n  For a folder, write ./{name}") from None


def config_on_hub(name: str) -> Path | None:
    """Returns the folder with the adapter's config, or None if `name` is not an adapter's repository."""
    try:
        return Path(hub.hf_hub_download(name, ADAPTER_CONFIG)).parent
    except Exception:
        return None


def digest(folder: Path) -> str:
    """Returns a digest of what the adapter computes, so that an export of the same trial has the same one."""
    config = read_config(folder)
    scales = [config.get(name) for name in ("lora_alpha", "alpha_pattern", "use_rslora")]
    with (folder / ADAPTER_WEIGHTS).open("rb") as file:
        weights_digest = hashlib.file_digest(file, "sha256").digest()
    return hashlib.sha256(weights_digest + repr(scales).encode()).hexdigest()[:16]


def trained_tokens(folder: Path) -> set[int]:
    """Returns the ids of the tokens whose embeddings the adapter holds."""
    indices = read_config(folder).get("trainable_token_indices") or []
    if isinstance(indices, dict):  # a list for each layer
        return set().union(*indices.values())
    return set(indices)


def copy(folder: Path, into: Path) -> None:
    """Copies the adapter's config and weights into a new folder."""
    into.mkdir()
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        shutil.copyfile(folder / name, into / name)
