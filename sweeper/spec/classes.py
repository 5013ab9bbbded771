"""Builds an Optuna sampler or pruner that a spec names by its class: `{class: package.Name, args: {...}}`."""

import contextlib
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, JsonValue


def _check_shape(value: Any) -> Any:
    if others := set(value) - {"class", "args"}:
        raise ValueError(f"takes only class and args, so {min(others)} belongs under args")
    if not isinstance(value.get("class"), str) or not isinstance(value.get("args") or {}, dict):
        raise ValueError("must be written {class: package.Name, args: {name: value}}")
    return value


ByClass = Annotated[dict[str, JsonValue], BeforeValidator(_check_shape)]


def name_of(setting: str | Mapping[str, Any]) -> str:
    """Returns the name of a built-in sampler or pruner, or else that of the class."""
    return setting if isinstance(setting, str) else setting["class"]


def find(name: str, folder: Path) -> Any:
    """Imports `package.Name`, `module:Name` or `file.py:Name`. A user's own module is looked for in `folder`."""
    file, _, attribute = name.rpartition(":")
    if file.endswith(".py"):
        path = folder / file
        folder = path.parent
        name = f"{path.stem}:{attribute}"
    with _importing_from(folder):
        return pkgutil.resolve_name(name)


def takes_seed(kind: Any) -> bool:
    return "seed" in inspect.signature(kind).parameters


def build(setting: Mapping[str, Any], folder: Path, **more: Any) -> Any:
    """Builds the class from its `args` and `more`. An argument that is itself written with `class` is built too."""
    arguments = dict(setting.get("args") or {})
    for name, value in arguments.items():
        if isinstance(value, dict) and "class" in value:
            arguments[name] = build(value, folder)
    with warnings.catch_warnings(action="ignore"):  # that the class is experimental
        return find(setting["class"], folder)(**arguments | more)


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
