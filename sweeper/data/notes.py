"""What preparing the data has to tell its user: all that was dropped, moved or left unread."""

from collections.abc import Callable
from typing import Any

_MOST_KINDS = 200  # a file may have a new key in every row


class Notes:
    def __init__(self) -> None:
        self.source = "train"  # the split that is being read
        self._found: dict[tuple[str, str], dict[str, Any]] = {}

    def count(self, what: str, place: str, mend: str | None = None) -> None:
        """`what` follows a number, as in `rows were truncated`. It may be published, so it quotes nothing of a row."""
        new = {"source": self.source, "count": 0, "what": what, "first": place} | ({"mend": mend} if mend else {})
        self._found.setdefault((self.source, what), new)["count"] += 1

    def unread(self, thing: str, place: str, mend: Callable[[], str | None]) -> None:
        what = f"rows have {thing}, which is not read"
        if (self.source, what) in self._found:
            self.count(what, place)
        elif len(self._found) < _MOST_KINDS:
            self.count(what, place, mend())
        else:
            self.count("more columns and keys are not read", place)

    def warn(self, sentence: str) -> None:
        self._found["", sentence] = {"source": self.source, "count": 0, "what": sentence, "first": None}

    def left_out(self, source: str, count: int, why: str) -> None:
        """Examples that were read, and are in no split."""
        if count:
            what = f"examples are left out: {why}"
            self._found[source, what] = {"source": source, "count": count, "what": what, "first": None}

    def find(self, what: str) -> dict[str, Any] | None:
        """The note on the split that is being read."""
        return self._found.get((self.source, what))

    def listed(self) -> list[dict[str, Any]]:
        return list(self._found.values())


def describe(note: dict[str, Any]) -> str:
    if not note["count"]:
        return str(note["what"])
    first = f" (first: {note['first']})" if note["first"] else ""
    mend = f"\n  {note['mend']}" if "mend" in note else ""
    return f"data.{note['source']}: {note['count']:,} {note['what']}{first}.{mend}"
