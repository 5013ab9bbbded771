"""Uploads an export to the Hugging Face Hub, for `export --push-to-hub`."""

import contextlib
import json
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from sweeper.errors import InputError, RunError, redact
from sweeper.exporting.base_files import PROCESSOR_FILES, TOKENIZER_FILES
from sweeper.spec.inputs.adapters import ADAPTER_CONFIG

# What a loader may read. One that is left from another model would be mixed into this one.
_MODEL_FILES = (
    *TOKENIZER_FILES, *PROCESSOR_FILES, "config.json", "generation_config.json", ADAPTER_CONFIG, "*.safetensors",
    "*.index.json", "pytorch_model*.bin", "adapter_model.bin", "modeling_*.py", "configuration_*.py",
    "tokenization_*.py", "*processing_*.py", "params.json", "tekken.json", "tokenizer.model.v*",
)  # fmt: skip


def open_repository(name: str, public: bool) -> str:
    """Creates the repository if need be, and returns its full id: a bare name is made in the user's own namespace."""
    with _asking_about(name):
        repository = str(hub.HfApi().create_repo(name, private=not public, exist_ok=True).repo_id)
    _files_if_allowed(repository, public)
    return repository


def upload(repository: str, public: bool, folder: Path, files: Collection[str], card: str) -> None:
    """Uploads the files and the card in one commit, which also removes what is left of an earlier model."""
    present = _files_if_allowed(repository, public)  # a merge may have taken an hour
    contents: dict[str, Path | bytes] = {name: folder / name for name in files}
    contents["README.md"] = card.encode()
    if ADAPTER_CONFIG in files:
        contents[ADAPTER_CONFIG] = _without_local_folders(folder / ADAPTER_CONFIG)
    with _asking_about(repository):
        operations: list[Any] = [hub.CommitOperationAdd(name, content) for name, content in contents.items()]
        if not any(name.endswith(".gguf") for name in files):  # such a file stands alone, beside any others
            earlier = [name for name in present if name not in files and _is_loaded(name)]
            operations += map(hub.CommitOperationDelete, earlier)
        hub.HfApi().create_commit(repository, operations, commit_message="Upload the model")


def _files_if_allowed(repository: str, public: bool) -> list[str]:
    """Returns the repository's files, and refuses a public one unless that was asked for.

    `create_repo(private=True)` leaves a repository that exists as public as it was.
    """
    with _asking_about(repository):
        info = hub.HfApi().model_info(repository)
    if not info.private and not public:
        raise InputError(
            f"{repository} is public, so anyone could download this model. Nothing was uploaded.\n"
            "  To publish it, add --public. Or name a private repository, or a new one."
        )
    return [file.rfilename for file in info.siblings or ()]


def _is_loaded(name: str) -> bool:
    """Tells whether a loader may read that file. Those in other folders are the owner's."""
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in _MODEL_FILES)


def _without_local_folders(adapter_config: Path) -> bytes:
    config = json.loads(adapter_config.read_bytes())
    base = Path(config["base_model_name_or_path"])
    if base.is_absolute():
        config["base_model_name_or_path"] = base.name
    return json.dumps(config, indent=2).encode()


@contextlib.contextmanager
def _asking_about(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # HTTP, validation and offline errors share no base class
        reason = redact(str(error)).strip().partition("\n")[0]
        raise RunError(
            f"Cannot push to {repository}: {reason}\n  Check the name, log in with hf auth login, and run this again."
        ) from None
