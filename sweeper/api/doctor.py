"""`doctor`: whether this machine is ready."""

import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import httpx
import huggingface_hub as hub

from sweeper import migrations
from sweeper.driver.tools import torch_gpus
from sweeper.errors import SweeperError, redact
from sweeper.launchers import devices, local
from sweeper.session.inputs import locate_model, quiet_libraries
from sweeper.spec.loading import SpecSource, load_with_folder
from sweeper.spec.settings import Resources, Spec
from sweeper.store.database import Database, choose_url
from sweeper.store.studies import main_studies
from sweeper.tracking.wandb.link import probe
from sweeper.wording import size_text

_NEEDED = ("torch", "transformers", "peft", "trl", "accelerate", "bitsandbytes", "datasets", "optuna", "wandb")
_OPTIONAL = ("deepspeed", "flash-attn", "psycopg")
_LOW_DISK_BYTES = 10 * 2**30


@dataclass(frozen=True)
class _Finding:
    state: Literal["ok", "warning", "problem"]
    detail: str


def doctor(
    source: SpecSource | None = None, overrides: Sequence[str] = (), storage: str | None = None
) -> list[dict[str, str]]:
    """Returns each check's name, state and detail. With a spec, it checks that spec's devices, model and store."""
    spec = None
    project_folder = Path.cwd()
    output = Path("sweeps").absolute()
    if source:
        spec, project_folder = load_with_folder(source, overrides)
        output = Path(spec.output_dir).absolute()
    checks: dict[str, Callable[[], _Finding]] = {
        "devices": lambda: _devices(spec),
        "versions": _versions,
        "hub": lambda: _hub(spec),
        "wandb": lambda: _wandb(spec, project_folder),
        "store": lambda: _store(spec, storage, output),
        "disk": lambda: _disk(output),
    }
    findings = []
    for name, check in checks.items():
        try:
            finding = check()
        except (SweeperError, OSError, subprocess.SubprocessError) as error:
            finding = _Finding("problem", " ".join(redact(str(error)).split()))
        findings.append({"check": name, "state": finding.state, "detail": finding.detail})
    return findings


def _devices(spec: Spec | None) -> _Finding:
    slots, idle_notes = local.find_slots(spec.resources if spec else Resources())
    gpus = [gpu for slot in slots for gpu in slot.gpus]
    if not gpus:
        bf16 = "with bf16" if devices.has_bf16(slots) else "no bf16"
        return _Finding("warning", f"no GPU in use; {devices.cores()} CPU cores, {bf16}")
    hardware = f"{len(gpus)} x {gpus[0].name}, {size_text(gpus[0].memory_bytes)} each"
    if not torch_gpus():
        advice = "Install a CUDA build that matches the driver."
        return _Finding("problem", f"{hardware}, but torch cannot use them. {advice}")
    if idle_notes:
        return _Finding("warning", " ".join([hardware, *idle_notes]))
    return _Finding("ok", hardware)


def _versions() -> _Finding:
    versions = [f"python {sys.version.split()[0]}"]
    for name in (*_NEEDED, *_OPTIONAL):
        try:
            versions.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            if name in _NEEDED:
                return _Finding("problem", f"{name} is not installed.")
    return _Finding("ok", ", ".join(versions))


def _hub(spec: Spec | None) -> _Finding:
    login = "not logged in, which gated models need (hf auth login)"
    if hub.get_token():
        login = "logged in"
    if spec and spec.model:
        with quiet_libraries():
            commit = locate_model(spec, None).commit
        return _Finding("ok", f"{spec.model.name} is at hand, commit {commit[:8]}; {login}")
    if hub.constants.HF_HUB_OFFLINE:
        return _Finding("warning", "HF_HUB_OFFLINE is set, so only cached models work")
    try:
        httpx.head(hub.constants.ENDPOINT, timeout=5)
    except httpx.HTTPError:
        return _Finding("warning", f"{redact(hub.constants.ENDPOINT)} does not answer, so only cached models work")
    return _Finding("ok", f"reachable; {login}")


def _wandb(spec: Spec | None, project_folder: Path) -> _Finding:
    mode = spec.wandb.mode if spec else "auto"
    if mode == "disabled":
        return _Finding("ok", "disabled")
    outcome, reason = probe(mode, project_folder)
    if outcome == "disabled":
        return _Finding("ok", f"disabled: {reason}")
    if outcome == "offline":
        return _Finding("warning", f"runs will be written offline: {reason}")
    return _Finding("ok", "has a key, and answers")


def _store(spec: Spec | None, storage: str | None, output: Path) -> _Finding:
    url = choose_url(storage, spec.storage if spec else None, str(output))
    database = Database(url, patience=5)
    migrations.migrate_store(database)
    count = len(main_studies(database))
    return _Finding("ok", f"{database.shown}, {count} studies")


def _disk(output: Path) -> _Finding:
    existing = next(path for path in (output, *output.parents) if path.exists())
    with tempfile.TemporaryFile(dir=existing):  # This raises if the folder cannot be written.
        free = shutil.disk_usage(existing).free
    detail = f"{size_text(free)} free for {output}"
    if free > _LOW_DISK_BYTES:
        return _Finding("ok", detail)
    return _Finding("warning", detail)
