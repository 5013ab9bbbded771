"""Hides packages from libraries that import whatever is installed, which costs every process seconds."""

import importlib
import sys

is_command_line = False  # It stays false in a user's program, which may want transformers whole later on.


def hide(package: str) -> None:
    """Makes a package look absent to whatever imports it from now on."""
    sys.modules[package] = None  # type: ignore[assignment]


def transformers_without_torch() -> None:
    """Imports transformers with torch hidden, if this process is the command line's.

    Tokenising needs no torch, whose memory would stay for the whole sweep. transformers looks for it only once.
    """
    if is_command_line and "torch" not in sys.modules:
        hide("torch")
        try:
            importlib.import_module("transformers")
        finally:
            del sys.modules["torch"]  # SciPy would take the None for a module
