"""`init`: writes a spec that runs as it is. The packaged ones are here, and need none of the heavier packages."""

from importlib.resources import files
from pathlib import Path

from sweeper.api.init.writing import SPEC_FILE, write_spec
from sweeper.errors import InputError
from sweeper.spec.objectives import GRPO, SFT

_QUICKSTART = files("sweeper") / "quickstart"
# By objective, the folder of a packaged spec, and the files that it names.
_QUICKSTARTS = {
    SFT.name: (_QUICKSTART, ["orders.jsonl"]),
    GRPO.name: (_QUICKSTART / "grpo", ["sums.jsonl", "rewards.py"]),
}


def write_quickstart(folder: Path, objective: str | None = None) -> list[Path]:
    """Writes a packaged spec with the files that it names, and returns their paths."""
    if objective not in (None, *_QUICKSTARTS):
        raise InputError(f"There is no ready example of objective: {objective}. Give --model and --data too.")
    source, names = _QUICKSTARTS[objective or SFT.name]
    spec = (source / SPEC_FILE).read_text(encoding="utf-8")
    return write_spec(folder, spec, {name: (source / name).read_text(encoding="utf-8") for name in names})
