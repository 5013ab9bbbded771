"""Brings into a scorer's fingerprint the user's modules that it imports only once it is called.

Which of them a call imports may depend on the answers, so a study's folder remembers all that any call has imported,
each with its digest at that time. Before a study scores anything, it tries the scorer on the references: the modules
that this try imports always count. Any other counts only while it differs from its digest: no earlier score rests on a
module that was never imported, so finding one changes nothing.
A file that the scorer writes before it first imports it is its output, and never counts.
"""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from sweeper.metrics.import_watch import ABSENT, WRITTEN, digest_of
from sweeper.protocol.folders import write_atomically

_ALWAYS = "always"  # stands in for a digest, and equals none


@dataclass(frozen=True)
class LateImports:
    """What one call imported. Files are named from the working folder."""

    digests: dict[str, str]
    fresh: set[str]  # changed during the call, perhaps by a child process, so that a later call has to judge them

    @classmethod
    def read(cls, log: Path) -> "LateImports":
        versions: dict[str, set[str]] = defaultdict(set)
        fresh = set()
        for line in log.read_text(encoding="utf-8").split("\n")[:-1]:
            name, digest, is_fresh = json.loads(line)
            versions[name].add(digest)
            if is_fresh:
                fresh.add(name)
        digests = {}
        for name, seen in versions.items():
            if WRITTEN in seen:
                digests[name] = WRITTEN
            else:
                digests[name] = "+".join(sorted(seen))
        return cls(digests, fresh)

    def counted(self, workdir: Path, record: Path | None, is_try: bool) -> list[tuple[str, str]]:
        """Adds the new files to the folder `record`. Returns the names and digests that enter the fingerprint."""
        known = _remembered(record) if record else {}
        new = self._new_files(known, always_count=is_try or record is None)
        if new and record:
            _remember(record, new)
        for name, digest in new.items():
            known[name] = {digest}
        return self._changed_files(known, workdir)

    def _new_files(self, known: dict[str, set[str]], always_count: bool) -> dict[str, str]:
        """Returns what to remember of each file that no earlier call imported."""
        new = {}
        for name in self.digests.keys() - known.keys() - self.fresh:
            digest = self.digests[name]
            if always_count and digest not in (ABSENT, WRITTEN):
                digest = _ALWAYS
            new[name] = digest
        return new

    def _changed_files(self, known: dict[str, set[str]], workdir: Path) -> list[tuple[str, str]]:
        """Returns the name and the present digest of each known file that is not as it is remembered."""
        changed = []
        for name in sorted(known):
            if WRITTEN in known[name]:
                continue
            digest = self.digests.get(name)
            if digest is None or digest == WRITTEN:
                digest = digest_of(workdir / name)
            if known[name] != {digest}:
                changed.append((name, digest))
        return changed


def _remembered(record: Path) -> dict[str, set[str]]:
    """Returns each file's remembered digests.

    Two calls at once may have seen a file before and after an edit. It then has two digests, and always counts.
    """
    known: dict[str, set[str]] = {}
    for file in record.glob("*.json"):
        try:
            digests = json.loads(file.read_bytes())
        except ValueError:  # emptied by a power cut. Its modules are noted again when they are next imported
            continue
        for name, digest in digests.items():
            known.setdefault(name, set()).add(digest)
    return known


def _remember(record: Path, digests: dict[str, str]) -> None:
    """Adds digests to the record. Each addition is a file of its own, so that trials on several nodes need no lock."""
    text = json.dumps(digests, sort_keys=True)
    record.mkdir(parents=True, exist_ok=True)
    write_atomically(record / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json", text)
