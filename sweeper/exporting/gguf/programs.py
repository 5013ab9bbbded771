"""Finds llama.cpp's programs, and runs them so that none outlives this process, even if that is killed."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sweeper.driver import crash
from sweeper.errors import InputError, RunError
from sweeper.launchers import supervisor

_NAMES = ("convert_hf_to_gguf.py", "llama-quantize", "llama-server")
_HOW_TO_INSTALL = (
    "  Install a build that has all three: conda create --prefix ./llama.cpp --channel conda-forge llama.cpp=8646\n"
    "  Or clone and build https://github.com/ggml-org/llama.cpp. Then add --llama-cpp ./llama.cpp"
)


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    quantizer: Path
    server: Path

    @classmethod
    def find(cls, folder: str | os.PathLike[str] | None) -> "LlamaCpp":
        """Looks in `folder`, which is an environment, a built checkout or their `bin`, or else on PATH."""
        if folder is None:
            where = "on PATH"
            places = [Path(entry).absolute() for entry in os.get_exec_path()]
        else:
            where = f"in {folder}"
            root = Path(folder).expanduser().absolute()
            places = [root, root / "bin", root / "build" / "bin"]
        places += [place.parents[1] for place in places if place.parts[-2:] == ("build", "bin")]  # has the converter
        paths = {name: _first_file(places, name) for name in _NAMES}
        if missing := [name for name, path in paths.items() if path is None]:
            raise InputError(
                f"GGUF takes llama.cpp's programs, and these are not {where}: {', '.join(missing)}.\n{_HOW_TO_INSTALL}"
            )
        return cls(*filter(None, paths.values()))


def _first_file(places: list[Path], name: str) -> Path | None:
    return next((place / name for place in places if os.path.isfile(place / name)), None)  # noqa: PTH113 - never raises


class Program:
    """A program that has been started under a supervisor, which ends it once its input is closed."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process = process
        self.log = log

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def last_words(self, lines: int = 8) -> str:
        return "\n".join(f"  {line}" for line in crash.tail(self.log, lines).splitlines())


@contextlib.contextmanager
def started(command: Sequence[str | Path], log: Path, variables: Mapping[str, str] = {}) -> Iterator[Program]:
    """Runs the command for as long as the block does. Its exit status goes to a file beside the log."""
    # The server takes its options from LLAMA_ARG_*, such as another model or host. The converter needs no network.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    supervised = [sys.executable, "-P", supervisor.__file__, log.with_suffix(".status"), "0", *command]
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, supervised)),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=inherited | {"HF_HUB_OFFLINE": "1", **variables},
            start_new_session=True,
        )
    try:
        yield Program(process, log)
    finally:
        process.communicate()


def run(command: Sequence[str | Path], log: Path, name: str) -> None:
    """Runs the command to its end, and raises if it fails."""
    with started(command, log) as program:
        program.process.wait()
    status = log.with_suffix(".status")
    if not status.exists() or status.read_text() != "0":
        raise RunError(f"{name} failed:\n{program.last_words(2)}")
