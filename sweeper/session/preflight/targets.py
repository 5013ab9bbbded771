"""Checks the layers that a spec names against those that its model has."""

import re

from sweeper.driver.tools import inspect_model
from sweeper.errors import InputError
from sweeper.models import model_files
from sweeper.spec.settings import Spec, target_patterns
from sweeper.spec.space import Range
from sweeper.store.records import VariantRecord


def check_targets(spec: Spec, stored: VariantRecord | None, files: model_files.ModelFiles) -> None:
    """Checks the `target_modules` and `modules_to_save` that are new to the study against the model's layers.

    PEFT passes over a misspelt name as long as another one matches, and fails on a module that is no layer.
    """
    checked = set(target_patterns("all-linear").items())
    saved_modules = spec.train.modules_to_save
    if stored:
        checked |= _searched_targets(stored.spec)
        saved_modules = []
    targets = sorted(_searched_targets(spec) - checked)
    if not targets and not saved_modules:
        return
    modules = inspect_model(spec, files.path, [])
    for name in saved_modules:
        _check_saved_module(name, layers=modules.adaptable, blocks=modules.blocks)
    for name, pattern in targets:
        _check_target(name, pattern, layers=modules.adaptable, blocks=modules.blocks)


def _searched_targets(spec: Spec) -> set[tuple[str, str]]:
    """Returns each name that any trial may have in `target_modules`, with its pattern."""
    choices = spec.space.get("target_modules", [spec.train.target_modules])
    assert not isinstance(choices, Range)
    targets: set[tuple[str, str]] = set()
    for choice in choices:
        targets.update(target_patterns(choice).items())
    return targets


def _check_saved_module(name: str, *, layers: list[str], blocks: list[str]) -> None:
    if not any(f".{path}".endswith(f".{name}") for path in (*layers, *blocks)):
        raise InputError(f"modules_to_save: {name} is no layer of this model. Its layers are: {_names(layers)}.")


def _check_target(name: str, pattern: str, *, layers: list[str], blocks: list[str]) -> None:
    names = _names(layers)
    if not any(re.fullmatch(pattern, path) for path in layers):
        raise InputError(f"target_modules: {name} matches no layer of this model. Its layers are: {names}.")
    for block in blocks:
        if re.fullmatch(pattern, block):
            raise InputError(f"target_modules: {name} also matches {block}, which takes no adapter. Use: {names}.")


def _names(layers: list[str]) -> str:
    return ", ".join(sorted({path.rpartition(".")[2] for path in layers}))
