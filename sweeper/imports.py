"""Keeps torch out of the `sweeper` program, where transformers would import it only to tokenise."""

import importlib
import sys

own_process = False  # false in a user's program, which may want transformers whole later on


def transformers_without_torch() -> None:
    """Saves seconds now, and memory for the whole sweep. transformers looks for torch once, when it is imported."""
    if own_process and "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]  # None makes a package look absent
        try:
            importlib.import_module("transformers")
        finally:
            del sys.modules["torch"]  # SciPy would take the None for a module
