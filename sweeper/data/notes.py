"""Collects what the user must be told of the data: all that was dropped, moved or left unread."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

_MOST_KINDS = 200  # a file may have a new key in every row


class NoteKind(enum.Enum):
    """Names what a note is about, as far as any code acts on that."""

    NOT_WHOLE = enum.auto()  # rows were dropped, truncated, split or shortened
    UNREAD_COLUMN = enum.auto()
    UNREAD_MESSAGE_KEY = enum.auto()
    LABELS_DIFFER_IN_CASE = enum.auto()
    LABELS_MAY_BE_NO_CLASSES = enum.auto()
    COLUMNS_GUESSED = enum.auto()
    ENCODING_GUESSED = enum.auto()
    HELD_OUT_FILES_SKIPPED = enum.auto()
    SPLITS_READ_AS_ONE = enum.auto()
    SOME_FILES_READ = enum.auto()
    ROWS_WRAPPED = enum.auto()  # a JSON file holds more than its rows
    EMPTY_SOURCE = enum.auto()
    EMPTY_TEST_SET = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Note:
    """Says one thing of a source: what happened to some of its rows or, with a count of 0, a sentence of its own."""

    source: str  # train, eval or test
    count: int
    what: str
    first: str | None = None  # the place of the first such row
    fix: str | None = None

    @property
    def setting(self) -> str:
        return f"data.{self.source}"

    def describe(self, setting: str | None = None) -> str:
        """Returns the note as a sentence. `setting` names its source, where that is not one of `data`'s."""
        setting = setting or self.setting
        if not self.count:
            return self.what.replace(f"{self.setting}:", f"{setting}:", 1)
        text = f"{setting}: {self.count:,} {self.what}"
        if self.first:
            text += f" (first: {self.first})"
        text += "."
        if self.fix:
            text += f"\n  {self.fix}"
        return text

    def to_json(self) -> dict[str, Any]:
        body = {"source": self.source, "count": self.count, "what": self.what, "first": self.first}
        if self.fix:
            body["mend"] = self.fix
        return body

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> "Note":
        return cls(body["source"], body["count"], body["what"], first=body["first"], fix=body.get("mend"))


class Notes:
    """Keeps one note of each kind for each source, in the order in which they came up."""

    def __init__(self) -> None:
        self.source = "train"  # the split that is being read
        self._notes: dict[tuple[str | None, str], Note] = {}

    def count(self, what: str, place: str, fix: str | None = None) -> None:
        """Counts one more row. `what` follows a number, as in `rows were truncated`.

        It may be published, so it quotes nothing of a row.
        """
        note = self.find(what) or Note(self.source, 0, what, first=place, fix=fix)
        self._notes[self.source, what] = replace(note, count=note.count + 1)

    def unread(self, thing: str, place: str, make_fix: Callable[[], str | None] = lambda: None) -> None:
        """Counts a row with a column or key that is not read. `make_fix` is called for the first such row only.

        The note quotes a name. `migrations/note_kinds.py` must match its words, or the name is published.
        """
        what = f"rows have {thing}, which is not read"
        if self.find(what):
            self.count(what, place)
        elif len(self._notes) < _MOST_KINDS:
            self.count(what, place, make_fix())
        else:
            self.count("more columns and keys are not read", place)

    def warn(self, sentence: str) -> None:
        """Adds a sentence that counts no rows. It stands once, however many sources give rise to it."""
        self._notes[None, sentence] = Note(self.source, 0, sentence)

    def left_out(self, source: str, count: int, why: str) -> None:
        """Counts examples that were read, and are in no split."""
        if count:
            what = f"examples are left out: {why}"
            self._notes[source, what] = Note(source, count, what)

    def find(self, what: str) -> Note | None:
        """Returns this note on the split that is being read, if there is one."""
        return self._notes.get((self.source, what))

    def listed(self) -> list[Note]:
        return list(self._notes.values())
