"""Puts the warnings about a study's data in the form in which they are stored with it."""

from collections.abc import Callable, Mapping

from sweeper.data import eval_rows
from sweeper.data.notes import Note, NoteKind
from sweeper.data.prepared import Prepared
from sweeper.protocol.data_warnings import DataWarning

# A note that counts no rows may quote a row, a label or a path. So it is published in other words, or not at all.
_PUBLIC_SENTENCES = {
    NoteKind.LABELS_DIFFER_IN_CASE: "Some labels differ only in case, and are taken as different classes.",
    NoteKind.LABELS_MAY_BE_NO_CLASSES: "Some labels are taken as classes, but may be several labels, or numbers.",
    NoteKind.COLUMNS_GUESSED: "A table has no header, and the roles of its columns were guessed.",
    NoteKind.ENCODING_GUESSED: "A data file is not UTF-8, and its encoding was guessed.",
    NoteKind.HELD_OUT_FILES_SKIPPED: "Files that data.eval or data.test names are left out of training.",
    NoteKind.SPLITS_READ_AS_ONE: "Files that are named for several splits are read as one.",
    NoteKind.SOME_FILES_READ: "Only some of the files of a data folder are read.",
    NoteKind.ROWS_WRAPPED: "A data file holds more than its rows, and the rest is not read.",
    NoteKind.EMPTY_SOURCE: "A data source has no rows.",
    NoteKind.EMPTY_TEST_SET: "Nothing is left of data.test.",
}
# These count rows, but quote a name. In a table without a header, the names of the columns are the first row.
_WITHOUT_THE_NAME = {
    NoteKind.UNREAD_COLUMN: "rows have a column or key that is not read",
    NoteKind.UNREAD_MESSAGE_KEY: "rows have a message with a column or key that is not read",
}


def of_tokens(
    prepared: Prepared, loss_sets: Mapping[str, Prepared], kind_of: Callable[[Note], NoteKind]
) -> list[DataWarning]:
    """Returns the warnings about a variant's tokens. `loss_sets` holds those of each `loss` metric, by its name."""
    summary = prepared.read_summary()
    warnings = [_of_note(note, kind_of(note), note.setting) for note in summary.notes]
    warnings += [DataWarning(text=line, public=line) for line in summary.overlap_warnings()]
    for name, tokens in loss_sets.items():
        for note in tokens.read_loss_set_summary().notes:
            warnings.append(_of_note(note, kind_of(note), f"metrics.{name}.data"))
    return warnings


def of_shared_rows(rows: Prepared) -> list[DataWarning]:
    """Returns the warnings about the eval rows that all variants answer."""
    count = eval_rows.read_counts(rows).left_out
    if not count:
        return []
    public = f"{count:,} eval rows are left out, since a model that was compared would cut or drop them."
    return [DataWarning(text=eval_rows.describe(rows), public=public)]


def _of_note(note: Note, kind: NoteKind, setting: str) -> DataWarning:
    text = note.describe(setting)
    if not note.count:
        return DataWarning(text=text, public=_PUBLIC_SENTENCES.get(kind))
    what = _WITHOUT_THE_NAME.get(kind, note.what)
    return DataWarning(text=text, public=f"{setting}: {note.count:,} {what}.")
