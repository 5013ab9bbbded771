"""Recovers the kind of a note on the data. Formats 1 and 2 store a note as its sentence, without a code.

A study keeps the tokens that it began with, and so the words of the release that made them. When a note is worded
anew, add a pattern here, and keep the one that it had.
"""

import re

from sweeper.data.notes import Note, NoteKind

# For the notes that count rows. The first pattern that matches decides, so those that quote a name come first.
_COUNTED = {
    r"rows have a message with the key .*, which is not read": NoteKind.UNREAD_MESSAGE_KEY,
    r".*\b(the column|the key) .*, which is not read": NoteKind.UNREAD_COLUMN,
    r".*were dropped": NoteKind.NOT_WHOLE,
    r"rows were (truncated|split)": NoteKind.NOT_WHOLE,
    r"conversations were too long, and keep only the whole turns that fit": NoteKind.NOT_WHOLE,
}
_UNCOUNTED = {
    r"The labels .* differ only in case": NoteKind.LABELS_DIFFER_IN_CASE,
    r".*: The label .* (looks like several|is one of [\d,]+ whole numbers)": NoteKind.LABELS_MAY_BE_NO_CLASSES,
    r"A table has no header": NoteKind.COLUMNS_GUESSED,
    r".* was read as \S+, such as": NoteKind.ENCODING_GUESSED,
    r"data\.\w+ leaves out the files": NoteKind.HELD_OUT_FILES_SKIPPED,
    r"data\.\w+ matches files that are named for several": NoteKind.SPLITS_READ_AS_ONE,
    r"data\.\w+ takes only the": NoteKind.SOME_FILES_READ,
    r".*: the rows are under ": NoteKind.ROWS_WRAPPED,
    r"data\.\w+: .* has no rows": NoteKind.EMPTY_SOURCE,
    r"Nothing is left of data\.test": NoteKind.EMPTY_TEST_SET,
}


def kind_of(note: Note) -> NoteKind:
    patterns = _COUNTED if note.count else _UNCOUNTED
    for pattern, kind in patterns.items():
        if re.match(pattern, note.what, re.DOTALL):
            return kind
    return NoteKind.OTHER
