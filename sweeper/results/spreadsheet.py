"""Writes trials as CSV that a spreadsheet opens without running any of it."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from sweeper.store.views import Trial


def flat_rows(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Returns a row for each trial, with a column for each hyperparameter and each metric."""
    rows = []
    for trial in trials:
        row = {name: value for name, value in trial.to_dict().items() if name not in ("params", "metrics", "history")}
        row |= {f"params.{name}": value for name, value in trial.params.items()}
        row |= {f"metrics.{name}": value for name, value in trial.metrics.items()}
        rows.append(row)
    return rows


def trials_csv(trials: Sequence[Trial]) -> str:
    rows = flat_rows(trials)
    names = [name for row in rows for name in row]
    titles = list(dict.fromkeys(["number", *names]))
    text = io.StringIO()
    # Text is always quoted, so that a spreadsheet that splits at semicolons cannot start a cell inside it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(titles)
    for row in rows:
        writer.writerow([_cell(row.get(name)) for name in titles])
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict | bool):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and _may_be_formula(value):
        return f"'{value}"
    return value


def _may_be_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
