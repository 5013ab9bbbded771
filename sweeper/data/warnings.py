"""The warnings about a study's data, in the form in which they are stored with it."""

import re
from collections.abc import Mapping
from typing import Any

from sweeper.data import eval_rows
from sweeper.data.notes import describe
from sweeper.data.prepare import warnings_of
from sweeper.data.prepared import Prepared
from sweeper.protocol.data_warnings import DataWarning

# A note that counts no rows may quote a row, a label or a path. So it is published in other words, or not at all.
_PUBLIC_WORDS = {
    r"The labels .* differ only in case": "Some labels differ only in case, and are taken as different classes.",
    r".* was read as \S+, such as": "A data file is not UTF-8, and its encoding was guessed.",
    r"data\.\w+ leaves out the files": "Files that data.eval or data.test names are left out of training.",
    r"data\.\w+ matches files that are named for several": "Files that are named for several splits are read as one.",
    r"data\.\w+ takes only the": "Only some of the files of a data folder are read.",
    r".*: the rows are under ": "A data file holds more than its rows, and the rest is not read.",
    r"data\.\w+: .* has no rows": "A data source has no rows.",
    r"Nothing is left of data\.test": "Nothing is left of data.test.",
}


def of_tokens(prepared: Prepared, loss_sets: Mapping[str, Prepared]) -> list[DataWarning]:
    """`loss_sets` holds the tokens of each `loss` metric, by its name."""
    summary = prepared.summary()
    warnings = [DataWarning(describe(note), _public(note)) for note in summary["notes"]]
    # The rest are counts of shared prompts.
    warnings += [DataWarning(line, line) for line in warnings_of(summary | {"notes": []})]
    for name, tokens in loss_sets.items():
        for note in tokens.summary()["notes"]:
            text = describe(note).replace("data.eval:", f"metrics.{name}.data:", 1)
            public = _public(note)
            warnings.append(DataWarning(text, public and public.replace("data.eval:", f"metrics.{name}.data:", 1)))
    return warnings


def of_shared_rows(rows: Prepared) -> list[DataWarning]:
    """`rows` are the eval rows that all variants answer."""
    count = rows.summary()["left_out"]
    if not count:
        return []
    public = f"{count:,} eval rows are left out, since a model that was compared would cut or drop them."
    return [DataWarning(eval_rows.describe(rows), public)]


def _public(note: dict[str, Any]) -> str | None:
    if not note["count"]:
        return next((words for start, words in _PUBLIC_WORDS.items() if re.match(start, note["what"], re.DOTALL)), None)
    # In a table without a header, the names of the columns are the first row.
    what = re.sub(
        r"\b(the column|the key) .*, which is not read",
        "a column or key that is not read",
        note["what"],
        flags=re.DOTALL,
    )
    return f"data.{note['source']}: {note['count']:,} {what}."
