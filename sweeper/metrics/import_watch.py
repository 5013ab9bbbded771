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
    """Returns a digest of the file's code, or `ABSENT`."""
    try:
        return hashlib.sha256(code_of(file).encode(errors="replace")).hexdigest()[:16]
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT


class ImportWatch:
    """Gathers the code of the scorer's module until `begin_calls`, and from then on writes each file to `log`."""

    def __init__(self, log: Path, started: float, scorer_folder: Path) -> None:
        self.log = log
        self.started = started  # when the call began, by the clock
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
        """Notes a module that does not exist, since the user may yet write an optional one.

        Python calls this as the last finder on `sys.meta_path`, when no other has the module.
        """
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
                code = arguments[0]
                self._on_run(code.co_filename)
            elif event == "os.rename":
                destination = arguments[1]
                self._on_write(destination)
            else:
                name, _, flags = arguments
                if flags & (os.O_WRONLY | os.O_RDWR):
                    self._on_write(name)

    def _on_write(self, name: Any) -> None:
        if not isinstance(name, int) and os.fsdecode(name).endswith(".py"):
            self.written.add(_absolute(os.fsdecode(name)))

    def _on_run(self, name: str) -> None:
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
            digest = digest_of(file)
            is_fresh = self.started <= file.stat().st_ctime <= time.time()
            self._note(file, digest, is_fresh)

    def _is_users(self, file: Path) -> bool:
        """Returns whether a file is the user's own code, and not a library's."""
        if "site-packages" in file.parts or "dist-packages" in file.parts:
            return False
        if any(file.is_relative_to(library) for library in _LIBRARIES):
            return False
        folders = [self.workdir, self.scorer_folder, *map(_absolute, sys.path)]
        return any(file.is_relative_to(folder) for folder in folders)

    def _note(self, file: Path, digest: str, is_fresh: bool = False) -> None:
        """Appends a line to the log. That is a file, so that processes which the scorer forks are heard too."""
        name = file
        if file.is_relative_to(self.workdir):  # so that the project may be moved
            name = file.relative_to(self.workdir)
        with self.log.open("a", encoding="utf-8") as log:
            log.write(json.dumps([str(name), digest, is_fresh]) + "\n")


def _absolute(name: str | Path) -> Path:
    return Path(os.path.normpath(Path(name).absolute()))
