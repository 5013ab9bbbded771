"""Weights on disk. A folder appears whole or not at all: it is written aside, checked, flushed, and then renamed."""

import contextlib
import copy
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open

from sweeper.errors import RunError
from sweeper.protocol.folders import AttemptFolder
from sweeper.training.failures import DamagedCheckpoint
from sweeper.training.modeling.adapters import trainable


class Snapshot:
    """A copy in host memory of what trains. A rank that writes nothing passes no model."""

    def __init__(self, model: Any | None) -> None:
        self.parameters = []
        if model is not None:
            self.parameters = trainable(model)
        self.values = [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Puts the copy into the model for a moment."""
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


def load_adapter(model: Any, folder: Path) -> None:
    """Reads it into host memory first. PEFT would read it onto "cuda", which is GPU 0 for every rank."""
    model.load_adapter(str(folder), "default", is_trainable=True, torch_device="cpu")


def load_whole_model(model: Any, folder: Path) -> None:
    """Copies a saved model's weights into this one.

    The files cannot just be read by name: transformers saves many architectures under their published names and
    shapes, which are not those of its own modules, and only `from_pretrained` converts them back.
    """
    saved, loading = type(model).from_pretrained(
        folder,
        config=copy.deepcopy(model.config),
        dtype=model.dtype,
        attn_implementation="eager",
        output_loading_info=True,
    )
    if loading["missing_keys"]:
        raise DamagedCheckpoint(f"its checkpoint lacks {min(loading['missing_keys'])}")
    model.load_state_dict(saved.state_dict())


def check_whole(folder: Path, expected_values: int) -> None:
    """Raises unless all was saved. A save that gathered nothing leaves empty tensors, and PEFT only warns."""
    values = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)
                if not tensor.numel() or not tensor.isfinite().all():
                    raise RunError(f"The saved weights are not whole: {name} is empty or not finite.")
                values += tensor.numel()
    if values < expected_values:
        raise RunError(f"The saved weights are not whole: {values:,} of {expected_values:,} values were written.")


def follow_umask(folder: Path) -> None:
    """Gives the weights their folder's mode. safetensors writes files that only their owner can read."""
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


def remove(attempt: AttemptFolder, saved: str | None) -> None:
    """Removes a checkpoint or weights, if this attempt wrote them. One that lost its lease must not touch others'."""
    if saved is None:
        return
    folder = attempt.trial.path / saved
    if folder.parent == attempt.path:
        shutil.rmtree(folder, ignore_errors=True)
