"""`doctor`: whether this machine is ready."""

import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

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

Finding = tuple[str, str]  # ok, warning or problem; and the detail
_NEEDED = ("torch", "transformers", "peft", "trl", "accelerate", "bitsandbytes", "datasets", "optuna", "wandb")
_OPTIONAL = ("deepspeed", "flash-attn", "psycopg")
_LOW_DISK_BYTES = 10 * 2**30


def doctor(
    source: SpecSource | None = None, overrides: Sequence[str] = (), storage: str | None = None
) -> list[dict[str, str]]:
    """With a spec, its own devices, model and store are checked."""
    spec = None
    project_folder = Path.cwd()
    if source:
        spec, project_folder = load_with_folder(source, overrides)
    output = Path(spec.output_dir if spec else "sweeps").absolute()
    checks: dict[str, Callable[[], Finding]] = {
        "devices": lambda: _devices(spec.resources if spec else Resources()),
        "versions": _versions,
        "hub": lambda: _hub(spec),
        "wandb": lambda: _wandb(spec, project_folder),
        "store": lambda: _store(Database(choose_url(storage, spec.storage if spec else None, str(output)), 5)),
        "disk": lambda: _disk(output),
    }
    findings = []
    for name, check in checks.items():
        try:
            state, detail = check()
        except (SweeperError, OSError, subprocess.SubprocessError) as error:
            state, detail = "problem", " ".join(redact(str(error)).split())
        findings.append({"check": name, "state": state, "detail": detail})
    return findings


def _devices(resources: Resources) -> Finding:
    slots, idle = local.find_slots(resources)
    if not (gpus := [gpu for slot in slots for gpu in slot.gpus]):
        return (
            "warning",
            f"no GPU in use; {devices.cores()} CPU cores, {'with' if devices.has_bf16(slots) else 'no'} bf16",
        )
    found = f"{len(gpus)} x {gpus[0].name}, {size_text(gpus[0].memory_bytes)} each"
    if not torch_gpus():
        return "problem", f"{found}, but torch cannot use them. Install a CUDA build that matches the driver."
    return "warning" if idle else "ok", " ".join([found, *idle])


def _versions() -> Finding:
    found = {}
    for name in (*_NEEDED, *_OPTIONAL):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            if name in _NEEDED:
                return "problem", f"{name} is not installed."
    return "ok", ", ".join(f"{name} {version}" for name, version in {"python": sys.version.split()[0], **found}.items())


def _hub(spec: Spec | None) -> Finding:
    token = "logged in" if hub.get_token() else "not logged in, which gated models need (hf auth login)"
    if spec and spec.model:
        with quiet_libraries():
            return "ok", f"{spec.model.name} is at hand, commit {locate_model(spec, None).commit[:8]}; {token}"
    if hub.constants.HF_HUB_OFFLINE:
        return "warning", "HF_HUB_OFFLINE is set, so only cached models work"
    try:
        httpx.head(hub.constants.ENDPOINT, timeout=5)
    except httpx.HTTPError:
        return "warning", f"{redact(hub.constants.ENDPOINT)} does not answer, so only cached models work"
    return "ok", f"reachable; {token}"


def _wandb(spec: Spec | None, project_folder: Path) -> Finding:
    mode = spec.wandb.mode if spec else "auto"
    if mode == "disabled":
        return "ok", "disabled"
    outcome, reason = probe(mode, project_folder)
    if outcome == "disabled":
        return "ok", f"disabled: {reason}"
    if outcome == "offline":
        return "warning", f"runs will be written offline: {reason}"
    return "ok", "has a key, and answers"


def _store(database: Database) -> Finding:
    migrations.migrate_store(database)
    count = len(main_studies(database))
    return "ok", f"{database.shown}, {count} studies"


def _disk(output: Path) -> Finding:
    existing = next(path for path in (output, *output.parents) if path.exists())
    with tempfile.TemporaryFile(dir=existing):
        free = shutil.disk_usage(existing).free
    return "ok" if free > _LOW_DISK_BYTES else "warning", f"{size_text(free)} free for {output}"
