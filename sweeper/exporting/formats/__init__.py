"""The formats in which a trial's model is exported.

To add one, write a module with a `write` function (see `exporting/interface.py`), and list it in `FORMATS`.
`exporting/folder.py` chooses among them.
"""

from sweeper.exporting.formats import adapter, full, gguf, merged
from sweeper.exporting.interface import Format

FORMATS: dict[str, Format] = {
    "adapter": adapter.write,
    "merged": merged.write,
    "full": full.write,
    "gguf": gguf.write,
}
