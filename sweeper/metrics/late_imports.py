"""The user's modules that a scorer imports only once it is called, and how they enter its fingerprint.

Which of them a call imports may depend on the answers, so a study's folder remembers all that any call has imported,
each with its digest at that time. Those that the try on references imports always count. Any other counts only while
it differs from that digest: no earlier score rests on a module that was never imported, so finding one changes nothing.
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
            digests[name] = WRITTEN if WRITTEN in seen else "+".join(sorted(seen))
        return cls(digests, fresh)

    def counted(self, workdir: Path, record: Path | None, is_try: bool) -> list[tuple[str, str]]:
        """Adds the new files to the folder `record`. Returns the names and digests that enter the fingerprint."""
        known = _remembered(record) if record else {}
        new = {}
        for name in self.digests.keys() - known.keys() - self.fresh:
            new[name] = self.digests[name]
            if (is_try or record is None) and new[name] not in (ABSENT, WRITTEN):
                new[name] = _ALWAYS
            known[name] = {new[name]}
        if new and record:
            _remember(record, new)
        counted = []
        for name in sorted(known):
            if WRITTEN in known[name]:
                continue
            digest = self.digests.get(name)
            if digest is None or digest == WRITTEN:
                digest = digest_of(workdir / name)
            if known[name] != {digest}:
                counted.append((name, digest))
        return counted


def _remembered(record: Path) -> dict[str, set[str]]:
    """Two calls at once may have seen a file before and after an edit. It then has two digests, and always counts."""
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
    """Each addition is a file of its own, so that trials on several nodes need no lock."""
    text = json.dumps(digests, sort_keys=True)
    record.mkdir(parents=True, exist_ok=True)
    write_atomically(record / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json", text)
