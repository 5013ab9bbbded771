"""Fills in what a spec leaves out, where the default depends on its other settings."""

from typing import Any

from sweeper.spec.loading import metrics, paths, variants
from sweeper.spec.loading.diagnostics import SECTIONS
from sweeper.spec.loading.document import Document
from sweeper.spec.settings import Spec, Train
from sweeper.spec.variants import default_quantization

_SECTION_NAMES = {key[-1] for key in SECTIONS if key} - {"eval", "test"}  # for those two, null asks for no such set
# The settings that hold a mapping or a list.
_CONTAINERS = _SECTION_NAMES | {
    "search", "columns", "added_tokens", "start_from", "tags", "chat_template_args", "learn_from", "metrics", "limits",
}  # fmt: skip


def drop_empty_sections(values: dict[str, Any]) -> None:
    """Removes each section with nothing under it, such as a bare `train:`, so that its defaults apply.

    It also removes the empty entries of `search`, which is how `--set` takes one out.
    """
    for name, value in list(values.items()):
        if isinstance(value, dict):
            values[name] = _without_empty_entries(name, value)
        elif value is None and name in _CONTAINERS:
            del values[name]


def _without_empty_entries(name: str, section: dict[str, Any]) -> dict[str, Any]:
    if name == "search":
        return {key: item for key, item in section.items() if item is not None}
    return {key: item for key, item in section.items() if item is not None or key not in _CONTAINERS}


def settle_ranges(document: Document) -> None:
    """Sets `integer` in each searched range that leaves it out."""
    for _, space in variants.spaces(document):
        for name, dimension in space.items():
            is_range = isinstance(dimension, dict) and "one_of" not in dimension
            if is_range and dimension.get("integer") is None:
                dimension["integer"] = takes_integers(name, dimension)


def takes_integers(name: str, bounds: dict[str, Any]) -> bool:
    """Returns whether a range is of whole numbers: by its setting's type, or else by how its bounds are written."""
    if name in Train.model_fields and name != "lora_alpha":
        return Train.model_fields[name].annotation is int or name == "max_steps"
    if isinstance(bounds.get("low"), float):  # also 0.0, which the next line takes for a missing bound
        return False
    return all(isinstance(bounds.get(part) or 0, int) for part in ("low", "high", "step"))


def settle(spec: Spec, document: Document) -> None:
    """Writes the directions, the quantisation, the learning rate and beta into the document, once `spec` is checked."""
    metrics.settle_directions(spec, document)
    if not spec.kind.knows_training:
        return
    values = document.values
    model, _ = spec.built_in()
    if model.quantization == "auto" and spec.is_plain:  # else each variant settles it
        values["model"]["quantization"] = default_quantization(spec.train.method)
    default_rate = spec.train.task.learning_rate(spec.train.method)
    if default_rate != spec.train.learning_rate:
        values["train"].setdefault("learning_rate", default_rate)
    if spec.train.task.learns_from_rewards:
        values["train"].setdefault("beta", 0.0)
    _convert_choices(document)
    for index, point in enumerate(spec.sweep.start_from):
        values["sweep"]["start_from"][index] = paths.settled_point(document, point, ("sweep", "start_from"))


def _convert_choices(document: Document) -> None:
    """Gives each searched choice its setting's type, so that "1e-4" in quotes and 1e-4 are the same choice."""
    for _, space in variants.spaces(document):
        for name in space.keys() & Train.model_fields.keys():
            if isinstance(space[name], list):
                space[name] = [getattr(Train.model_validate({name: choice}), name) for choice in space[name]]
