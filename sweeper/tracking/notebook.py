"""Shows the live table in a Jupyter cell, and redraws it in place."""

import importlib
import io
import sys
from typing import Any

from rich.console import Console, RenderableType

_FORMAT = '<pre class="tex2jax_ignore mathjax_ignore" style="line-height: 1.3">{code}</pre>'


def is_kernel() -> bool:
    """Tells whether this process runs a notebook's cells."""
    if "IPython" not in sys.modules:
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class CellDisplay:
    def __init__(self) -> None:
        self.handle: Any = None

    def show(self, picture: RenderableType | None) -> None:
        console = Console(file=io.StringIO(), record=True, width=120, force_jupyter=False, color_system="truecolor")
        console.print(picture or "", end="")
        shown = {"text/plain": console.export_text(clear=False)}
        shown["text/html"] = console.export_html(code_format=_FORMAT, inline_styles=True)
        if self.handle is not None:
            self.handle.update(shown, raw=True)
        elif picture is not None:
            self.handle = importlib.import_module("IPython.display").display(shown, raw=True, display_id=True)
