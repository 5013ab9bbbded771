"""Finds the adapter that a study goes on from. The study keeps a copy with its tokens."""

import hashlib
import shutil
from pathlib import Path

import huggingface_hub as hub

from sweeper.errors import InputError, redact
from sweeper.spec.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, check_joinable, read_config

_TOKENIZER_FILES = ["token*", "*.jinja", "*tokens*.json", "vocab.*", "merges.txt", "*.model"]


def locate(name: str) -> Path:
    folder = Path(name)
    if not name.startswith("/"):
        try:
            commit = Path(hub.hf_hub_download(name, ADAPTER_CONFIG)).parent.name
            wanted = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *_TOKENIZER_FILES]
            folder = Path(hub.snapshot_download(name, revision=commit, allow_patterns=wanted, ignore_patterns=["*/*"]))
        except Exception as error:  # HTTP, validation and offline errors share no base class
            reason = redact(str(error.__cause__ or error)).strip().splitlines()[0]
            raise InputError(f"Cannot get the adapter {name}: {reason}\n  For a folder, write ./{name}") from None
    check_joinable(name, read_config(folder))
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{name} has no {ADAPTER_WEIGHTS}. Load it with PEFT, and save it again.")
    return folder


def config_on_hub(name: str) -> Path | None:
    """The folder with its config, if `name` is an adapter's repository."""
    try:
        return Path(hub.hf_hub_download(name, ADAPTER_CONFIG)).parent
    except Exception:
        return None


def digest(folder: Path) -> str:
    """Of what it computes: an export of the same trial gives the same."""
    config = read_config(folder)
    scales = [config.get(name) for name in ("lora_alpha", "alpha_pattern", "use_rslora")]
    with (folder / ADAPTER_WEIGHTS).open("rb") as file:
        return hashlib.sha256(hashlib.file_digest(file, "sha256").digest() + repr(scales).encode()).hexdigest()[:16]


def trained_tokens(folder: Path) -> set[int]:
    given = read_config(folder).get("trainable_token_indices") or []
    return {token for ids in given.values() for token in ids} if isinstance(given, dict) else set(given)


def keep(folder: Path, into: Path) -> None:
    into.mkdir()
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        shutil.copyfile(folder / name, into / name)
