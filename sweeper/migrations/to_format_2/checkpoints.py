"""Migrates the checkpoints of trials that will go on, and what the store and the event logs say of them."""

import contextlib
import json
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sweeper import manifest
from sweeper.migrations import staging
from sweeper.protocol.folders import StudyFolder, TrialFolder, write_atomically
from sweeper.store.records import TrialRecord
from sweeper.store.studies import StudyStore

_STATE_FILE = "sweeper.json"


def migrate(store: StudyStore, study: StudyFolder) -> None:
    with store.read() as reader:
        unfinished = [trial for trial in reader.trials() if trial.is_open]
    for trial in unfinished:
        folder = study.trial(trial.number)
        for checkpoint in sorted(folder.path.glob("attempt-*/checkpoint-*[0-9]")):
            _migrate_files(checkpoint)
        if trial.state == "running":
            _migrate_unread_events(folder, trial)
        if trial.checkpoint and trial.checkpoint.cost is None:
            trial.checkpoint = replace(trial.checkpoint, **_unannounced(folder, trial.checkpoint.path))
            with store.change() as change:
                change.save(trial)


def _migrate_files(checkpoint: Path) -> None:
    """Notes in a checkpoint's state how it differs from a new one. The weights and the optimiser stay as they are."""
    if not staging.is_half_changed(checkpoint):
        if not _is_whole(checkpoint):  # without a manifest that matches, its trial starts over
            return
        state = json.loads((checkpoint / _STATE_FILE).read_bytes())
        changes: dict[str, Any] = {}
        # Format 1 also trained the modules that text never reaches, and its optimiser's state has entries for them.
        if not state.pop("excludes_layers", False):
            changes["frozen_modules"] = ""
        if (checkpoint / "pytorch_model_fsdp.bin").exists():  # format 1 gathered FSDP's shards
            changes["gathered"] = True
        if not changes:
            return
        text = json.dumps(state | changes)
        staging.stage(checkpoint, lambda into: write_atomically(into / _STATE_FILE, text))
    staging.apply(checkpoint, lambda: _write_manifest(checkpoint))


def _write_manifest(checkpoint: Path) -> None:
    (checkpoint / manifest.NAME).write_text(manifest.text_for(checkpoint))


def _is_whole(checkpoint: Path) -> bool:
    if (checkpoint / manifest.NAME).exists():
        return manifest.damaged_file(checkpoint) is None
    try:  # format 1 has no manifest
        for name in ("trainer_state.json", _STATE_FILE):
            json.loads((checkpoint / name).read_bytes())
        for file in checkpoint.glob("*.safetensors"):
            safe_open(file, "np")
    except (FileNotFoundError, ValueError, SafetensorError):
        return False
    return any(checkpoint.rglob("*optim*")) and all(map(zipfile.is_zipfile, checkpoint.glob("*.pt*")))


def _unannounced(trial: TrialFolder, checkpoint: str) -> dict[str, Any]:
    """Returns the keys that a checkpoint's event lacks.

    Format 1 named the best weights so far only inside the checkpoint. They would be cleared away as leftovers.
    """
    weights = None
    with contextlib.suppress(OSError, ValueError):
        weights = json.loads((trial.path / checkpoint / _STATE_FILE).read_bytes())["best_weights"]
    return {"cost": 0.0, "weights": weights, "unevaluated": False}


def _migrate_unread_events(folder: TrialFolder, trial: TrialRecord) -> None:
    """Migrates the events that a killed driver never stored. Those before them keep their bytes and offsets."""
    log = folder.attempt(trial.attempts).events
    if not log.exists():
        return
    content = log.read_text(encoding="ascii", errors="replace")
    lines = content[trial.events_read :].split("\n")
    for number, line in enumerate(lines):
        with contextlib.suppress(ValueError):  # a torn line is skipped when it is read
            event = json.loads(line)
            if event["type"] == "checkpoint" and "cost" not in event:
                lines[number] = json.dumps(event | _unannounced(folder, event["path"]))
    write_atomically(log, content[: trial.events_read] + "\n".join(lines))
