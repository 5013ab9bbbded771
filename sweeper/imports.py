"""Hides packages from libraries that import whatever is installed, which costs every process seconds."""

import importlib
import sys

own_process = False  # false in a user's program, which may want transformers whole later on


def hide(package: str) -> None:
    sys.modules[package] = None  # type: ignore[assignment]  # None makes a package look absent


def transformers_without_torch() -> None:
    """Tokenising needs no torch, whose memory would stay for the whole sweep. transformers looks for it only once."""
    if own_process and "torch" not in sys.modules:
        hide("torch")
        try:
            importlib.import_module("transformers")
        finally:
            del sys.modules["torch"]  # SciPy would take the None for a module
