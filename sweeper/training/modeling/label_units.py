"""Converts a regression's last layer between the labels' own unit and standardised labels.

In memory it answers in standard units, in which any learning rate suits labels of any size, and 16 bits are enough.
In a trial's weights and in an export it answers in the labels' unit, as whoever loads them expects.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sweeper.data.summary import HeadFacts
from sweeper.errors import RunError
from sweeper.spec.objectives import REGRESSION
from sweeper.training.modeling.partitions import gathered, whole_shape

_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class LabelUnits:
    """The prediction is `shift` plus `scale` times the output of the layer with that path."""

    layer: str
    shift: float
    scale: float

    def offset(self, parameter: str) -> float:
        return self.shift if parameter == "bias" else 0.0


def set_up(model: Any, head: HeadFacts, folder: Path, partitioned: bool) -> None:
    """Notes the units on a model that was just loaded from `folder`, as `label_units`."""
    assert head.label_spread is not None
    mean, deviation = head.label_spread
    path, layer = _last_layer(model)
    if head.is_encoder and layer.bias is not None:
        model.label_units = LabelUnits(path, shift=mean, scale=deviation)
    else:  # a decoder's head has no bias, so its export could not add the mean back
        model.label_units = LabelUnits(path, shift=0.0, scale=math.hypot(mean, deviation))
    published = json.loads((folder / "config.json").read_bytes())
    if published.get("problem_type") == REGRESSION.problem_type:
        standardise(model, folder, partitioned)


def _last_layer(model: Any) -> tuple[str, Any]:
    layers = []
    for name in model.head_modules:
        for path, layer in model.get_submodule(name).named_modules(prefix=name):
            if getattr(layer, "out_features", None) == 1:
                layers.append((path, layer))
    if not layers:
        raise RunError(f"{type(model).__name__} does not end in a linear layer, so it cannot learn a regression.")
    return layers[-1]


@torch.no_grad()
def standardise(model: Any, folder: Path, partitioned: bool = False) -> None:
    """Sets the last layer from the one that is saved in `folder`, if there is one.

    It is read again, since loading in 16 bits rounds a bias of 2005 to 2008.
    """
    units = model.label_units
    layer = model.get_submodule(units.layer)
    for file, key, name in _saved_parameters(units, folder):
        saved = safe_open(file, "pt").get_tensor(key).double()
        parameter = getattr(layer, name)
        if saved.shape == whole_shape(parameter) and not parameter.is_meta:  # FSDP sends such a rank its weights later
            with gathered([parameter], partitioned):
                parameter.copy_((saved - units.offset(name)) / units.scale)


def restore_in(folder: Path, units: LabelUnits) -> None:
    """Puts the last layer of weights that were just saved into the labels' unit, and into 32 bits."""
    parameters = list(_saved_parameters(units, folder))
    if not parameters:
        raise RunError(f"The saved weights are not whole: {units.layer} is missing.")
    for file in {file for file, _, _ in parameters}:
        tensors = load_file(file)
        for _, key, name in parameters:
            if key in tensors:
                tensors[key] = (tensors[key].double() * units.scale + units.offset(name)).float()
        partial = file.with_suffix(".partial")  # the tensors are mapped from the file itself
        save_file(tensors, partial, metadata={"format": "pt"})
        partial.replace(file)


def _saved_parameters(units: LabelUnits, folder: Path) -> Iterator[tuple[Path, str, str]]:
    """Yields the file and the key of the last layer's `weight` and `bias`, each with that name."""
    for file in sorted(folder.glob("*.safetensors")):
        for key in safe_open(file, "pt").keys():  # noqa: SIM118
            layer, _, name = key.removeprefix(_PEFT_PREFIX).rpartition(".")
            if layer == units.layer:
                yield file, key, name
