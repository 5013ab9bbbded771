"""Fetches single files of a Hub dataset, which a spec cannot name."""

import shlex
from pathlib import Path

from sweeper.importers.config import Config, is_here
from sweeper.importers.draft import Draft


def fetch(draft: Draft, config: Config, hub_id: str, files: list[str]) -> list[Path]:
    """Returns where the `data_files` of a Hub dataset are on this machine. Each may be a glob."""
    label = config.label("data_files")
    copies = [config.path(file) for file in files]
    if all(map(is_here, copies)):
        draft.assume(f"{label}: the files of that name here are taken for those of {hub_id}.")
        return copies
    revision = config.text("revision")
    folder = _download(hub_id, files, revision)
    if folder is None or not all(is_here(folder / file) for file in files):
        command = ["hf", "download", hub_id, "--repo-type", "dataset", "--local-dir", "."]
        if revision:
            command += ["--revision", revision]
        for file in files:
            command += ["--include", file]
        raise config.error(
            "data_files",
            "picks files of a Hub dataset that could not be fetched. Check their names, or give --data FILE, or "
            f"download them here: {shlex.join(command)}",
        )
    draft.assume(f"{label}: the files of {hub_id} were downloaded into {folder}, where the spec reads them.")
    return [folder / file for file in files]


def _download(hub_id: str, files: list[str], revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    patterns = [file.replace("**/", "*") for file in files]  # The Hub's * crosses folders, and its ** needs one.
    try:
        return Path(snapshot_download(hub_id, repo_type="dataset", revision=revision, allow_patterns=patterns))
    except Exception:  # huggingface_hub's errors and those of its HTTP client have no common base
        return None
