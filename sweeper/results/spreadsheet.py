"""Trials as CSV that a spreadsheet opens without running any of it."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from sweeper.store.views import Trial


def flat_rows(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    rows = []
    for trial in trials:
        row = {name: value for name, value in trial.to_dict().items() if name not in ("params", "metrics", "history")}
        for section in ("params", "metrics"):
            row |= {f"{section}.{name}": value for name, value in getattr(trial, section).items()}
        rows.append(row)
    return rows


def trials_csv(trials: Sequence[Trial]) -> str:
    rows = flat_rows(trials)
    titles, text = list(dict.fromkeys(["number", *(name for row in rows for name in row)])), io.StringIO()
    # Text is always quoted, so that a spreadsheet that splits at semicolons cannot start a cell inside it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([titles, *([_cell(row.get(name)) for name in titles] for row in rows)])
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict | bool):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value
