"""How other hosts reach a SQLite file that only one host may open: they read a copy, and post their requests."""

import contextlib
import json
import sqlite3
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.errors import InputError, RunError
from sweeper.protocol.folders import write_atomically
from sweeper.store import leases

REPLY_SECONDS = 90.0  # a network filesystem may cache a folder's listing for a minute


@dataclass(frozen=True)
class Post:
    file: Path

    @property
    def folder(self) -> Path:
        return self.file.with_name(f"{self.file.name}.post")

    @property
    def copy(self) -> Path:
        return self.folder / "copy.db"

    @property
    def sign(self) -> Path:
        """Names the host and the job that hold the file, for as long as they rewrite it."""
        return self.folder / "holder.json"

    def read_sign(self) -> dict[str, Any] | None:
        try:
            sign = dict(json.loads(self.sign.read_text()))
        except (OSError, ValueError):
            return None
        return sign if sign["expires"] > time.time() else None

    def holder(self) -> str | None:
        sign = self.read_sign()
        return sign["host"] if sign and sign["host"] != leases.this_host() else None

    def hold(self) -> None:
        sign = {"host": leases.this_host(), "job": leases.this_job(), "expires": time.time() + leases.lease_seconds()}
        write_atomically(self.sign, json.dumps(sign))

    def publish(self) -> None:
        self.folder.mkdir(exist_ok=True)
        partial = self.folder / f".{uuid.uuid4().hex}"
        try:
            with (
                contextlib.closing(sqlite3.connect(f"{self.file.as_uri()}?mode=rw", uri=True, timeout=30)) as source,
                contextlib.closing(sqlite3.connect(partial)) as target,
            ):
                source.backup(target)
            partial.replace(self.copy)
        finally:
            partial.unlink(missing_ok=True)

    def ask(self, request: dict[str, Any]) -> Any:
        letter = self.folder / f"{time.time_ns()}-{uuid.uuid4().hex}.request"
        write_atomically(letter, json.dumps(request))
        deadline, answer = time.monotonic() + REPLY_SECONDS, letter.with_suffix(".reply")
        try:
            while not answer.exists():
                if time.monotonic() > deadline or (self.holder() is None and letter.exists()):
                    raise RunError("The driver that holds the database did not answer. Try again.")
                time.sleep(0.1)
            reply = json.loads(answer.read_text())
        finally:
            letter.unlink(missing_ok=True)
            answer.unlink(missing_ok=True)
        if "error" in reply:
            raise InputError(reply["error"])
        return reply["result"]

    def requests(self) -> Iterator[tuple[dict[str, Any], Path]]:
        """Each request once, with the file for its reply."""
        for letter in sorted(self.folder.glob("*.request")):
            try:
                request = json.loads(letter.read_text())
                letter.unlink()
            except FileNotFoundError:
                continue
            yield request, letter.with_suffix(".reply")
