"""Checkpoints and weights appear whole or not at all: written aside, checked, flushed, then renamed."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sweeper import manifest
from sweeper.errors import RunError
from sweeper.protocol.keys import Keyed
from sweeper.training.failures import DamagedCheckpoint

_STATE_FILE = "sweeper.json"


@dataclass
class TrialState(Keyed, keys="step first_loss exploded_steps best_value:best_cost best_weights frozen_modules"):
    """What a trial knows beyond its weights and optimiser. It travels in the checkpoint."""

    step: int = 0
    first_loss: float | None = None
    exploded_steps: int = 0
    best_cost: float | None = None
    best_weights: str | None = None
    # A pattern for what does not train. Once it is chosen, the optimiser's state has entries for just the rest.
    frozen_modules: str | None = None

    def save(self, checkpoint: Path) -> None:
        """The last to be written into a checkpoint."""
        (checkpoint / _STATE_FILE).write_text(json.dumps(self.to_json()))
        (checkpoint / manifest.NAME).write_text(manifest.text_for(checkpoint))

    @classmethod
    def load(cls, checkpoint: Path) -> "TrialState":
        return cls.from_json(json.loads((checkpoint / _STATE_FILE).read_text()))


def check_checkpoint(checkpoint: Path, trial: Path, best: str | None) -> None:
    """Trainer would crash on some damage, and on other go on silently with a new optimiser.

    `best` names weights that became the best after the checkpoint was written, at its own step.
    """
    if name := manifest.damaged_file(checkpoint):
        raise DamagedCheckpoint(f"its checkpoint's {name} is damaged")
    try:  # the best weights lie outside the checkpoint
        if best := best or TrialState.load(checkpoint).best_weights:
            check_whole(trial / best, 1)
    except (FileNotFoundError, ValueError, TypeError, SafetensorError, RunError) as error:
        raise DamagedCheckpoint(f"its checkpoint is damaged: {error}") from None


class Snapshot:
    """A copy in host memory of what trains. A rank that writes nothing passes no model."""

    def __init__(self, model: Any | None) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad] if model else []
        self.values = [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for index, parameter in enumerate(self.parameters):
            present = parameter.detach().to("cpu", copy=True)
            parameter.detach().copy_(self.values[index])
            self.values[index] = present


def follow_umask(folder: Path) -> None:
    """safetensors writes files that only their owner can read. A new folder shows what the user's umask allows."""
    for path in folder.glob("*.safetensors"):
        with contextlib.suppress(PermissionError):  # some network filesystems have no modes
            path.chmod(folder.stat().st_mode & 0o666)


def publish(partial: Path, final: Path) -> None:
    follow_umask(partial)
    for path in partial.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    partial.rename(final)


def count_trainable(model: Any) -> int:
    trainable = (parameter for parameter in model.parameters() if parameter.requires_grad)
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in trainable)


def check_whole(folder: Path, expected: int) -> None:
    """A sharded save that gathered nothing leaves empty tensors, and PEFT only warns about it."""
    found = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)
                if not tensor.numel() or not tensor.isfinite().all():
                    raise RunError(f"The saved weights are not whole: {name} is empty or not finite.")
                found += tensor.numel()
    if found < expected:
        raise RunError(f"The saved weights are not whole: {found:,} of {expected:,} values were written.")
