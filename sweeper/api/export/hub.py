"""`export --push-to-hub`."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from sweeper.errors import RunError, redact


def create_repository(name: str) -> str:
    """Returns its full id: a bare name is made in the user's own namespace."""
    return str(_hub("create_repo", name, private=True, exist_ok=True).repo_id)


def upload(folder: Path, repository: str, left_out: Collection[str], local_base: str | None) -> None:
    """A local base model is named without its folders."""

    def content(file: Path) -> Path | bytes:
        if local_base is None or not file.name.endswith("config.json"):
            return file
        text = file.read_text(encoding="utf-8")
        for escaped in (True, False):
            path, name = (json.dumps(each, ensure_ascii=escaped) for each in (local_base, Path(local_base).name))
            text = text.replace(path, name)
        return text.encode()

    files = (file for file in sorted(folder.rglob("*")) if file.is_file() and file.name not in left_out)
    additions = [hub.CommitOperationAdd(str(file.relative_to(folder)), content(file)) for file in files]
    _hub("create_commit", repository, operations=additions, commit_message="Upload the model")


def _hub(call: str, repository: str, **options: Any) -> Any:
    try:
        return getattr(hub.HfApi(), call)(repo_id=repository, **options)
    except Exception as error:  # HTTP, validation and offline errors share no base class
        reason = redact(str(error)).strip().partition("\n")[0]
        raise RunError(
            f"Cannot push to {repository}: {reason}\n  Check the name, log in with hf auth login, and run this again."
        ) from None
