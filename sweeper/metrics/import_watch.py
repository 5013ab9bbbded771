"""Runs inside a scorer's process, and notes each of the user's Python files at the moment when its code is run.

That sees every way of importing, and an edit after that moment is not mistaken for the code that gave the scores.
"""

import ast
import contextlib
import hashlib
import json
import os
import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ABSENT = "absent"  # stands for the digest of a file that does not exist
WRITTEN = "written"  # and for that of a file which the scorer wrote itself, as it may to run an answer

_LIBRARIES = (
    Path(sys.prefix, "lib"),
    Path(sys.base_prefix, "lib"),
    Path(sysconfig.get_path("stdlib")),
    Path(__file__).parents[1],
)


def code_of(file: Path) -> str:
    """Returns the file's source without its comments and layout."""
    source = file.read_bytes()
    try:
        return ast.unparse(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return source.decode(errors="replace")


def digest_of(file: Path) -> str:
    try:
        return hashlib.sha256(code_of(file).encode(errors="replace")).hexdigest()[:16]
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT


class ImportWatch:
    """Until `begin_calls`, it gathers the code of the scorer's module. From then on it writes each file to `log`."""

    def __init__(self, log: Path, started: float, scorer_folder: Path) -> None:
        self.log = log
        self.started = started
        self.workdir = Path.cwd()
        self.scorer_folder = scorer_folder
        self.at_import: dict[Path, str] = {}
        self.written: set[Path] = set()
        self.is_calling = False
        sys.addaudithook(self._audit)

    def begin_calls(self, module: Any) -> str:
        """Returns a digest of the scorer's module, and of the user's modules that it has imported so far."""
        main_file = Path(module.__file__ or "")
        if main_file.suffix == ".py" and _absolute(main_file) not in self.at_import:  # as of an installed package
            self.at_import[main_file] = code_of(main_file)
        self.is_calling = True
        sys.meta_path.append(self)
        return hashlib.sha256(repr(sorted(self.at_import.values())).encode()).hexdigest()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Python asks this last finder for modules that do not exist. The user may yet write an optional one."""
        folders = [self.scorer_folder] if path is None else path
        with contextlib.suppress(Exception):  # as in `_audit`
            for folder in folders:
                stem = _absolute(folder) / name.rpartition(".")[2]
                for file in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"):
                    if self._is_users(file) and not file.exists():
                        self._note(file, ABSENT)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("exec", "open", "os.rename"):
            return
        # An error would be raised in the scorer's own code. A sandbox for answers may have disabled parts of `os`.
        with contextlib.suppress(Exception):
            if event == "exec":
                self._runs(arguments[0].co_filename)
            elif event == "os.rename":
                self._writes(arguments[1])
            elif arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._writes(arguments[0])

    def _writes(self, name: Any) -> None:
        if not isinstance(name, int) and os.fsdecode(name).endswith(".py"):
            self.written.add(_absolute(os.fsdecode(name)))

    def _runs(self, name: str) -> None:
        if not name.endswith(".py"):
            return
        file = _absolute(name)
        if not self._is_users(file):
            return
        if not self.is_calling:
            if file not in self.written:
                self.at_import[file] = code_of(file)
        elif file in self.written:
            self._note(file, WRITTEN)
        else:
            self._note(file, digest_of(file), is_fresh=self.started <= file.stat().st_ctime <= time.time())

    def _is_users(self, file: Path) -> bool:
        if {"site-packages", "dist-packages"} & set(file.parts) or any(map(file.is_relative_to, _LIBRARIES)):
            return False
        folders = [self.workdir, self.scorer_folder, *map(_absolute, sys.path)]
        return any(map(file.is_relative_to, folders))

    def _note(self, file: Path, digest: str, is_fresh: bool = False) -> None:
        """Appends to a file, so that processes which the scorer forks are heard too."""
        name = file
        if file.is_relative_to(self.workdir):  # so that the project may be moved
            name = file.relative_to(self.workdir)
        with self.log.open("a", encoding="utf-8") as log:
            log.write(json.dumps([str(name), digest, is_fresh]) + "\n")


def _absolute(name: str | Path) -> Path:
    return Path(os.path.normpath(Path(name).absolute()))
