"""Writes the file of `eval --output`: a line of JSON for each row, with every model's answer and scores."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweeper.data.readers import finding
from sweeper.errors import InputError
from sweeper.evaluating.comparison import Result
from sweeper.protocol.folders import write_atomically
from sweeper.spec.settings import HubSource

_TABLES = (".csv", ".tsv", ".xlsx", ".parquet")


def checked(output: str | os.PathLike[str], source: str | HubSource) -> Path:
    """Returns the file's path, once it is known that it can be written and is none of the data's."""
    path = Path(output).expanduser().absolute()
    if path.suffix.lower() in _TABLES:
        raise InputError(f"--output is written as JSON Lines. Name it {path.stem}.jsonl.")
    if path.is_dir():
        raise InputError(f"--output {path} is a folder. Name a file.")
    if path.exists() and isinstance(source, str) and any(map(path.samefile, finding.files_of(source))):
        raise InputError(f"--output {path} is a file of --data, which would be lost. Name another.")
    if path.exists() and not _holds_answers(path):
        raise InputError(f"--output {path} exists, and is not a file that eval wrote. Name another.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"--output {path} cannot be written, since its folder is read-only.")
    return path


def _holds_answers(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8) in (b"", b'{"row": ')


def write(path: Path, places: list[str], untuned: Result, results: Sequence[Result]) -> None:
    scores = [_scores_by_row(result) for result in results]
    names = [result.rows.target.name for result in results]
    lines = []
    for row, question in enumerate(untuned.rows.questions):
        line: dict[str, Any] = {
            "row": places[row],
            "prompt": question.prompt,
            "reference": question.reference,
            "untuned": _answer(untuned, row),
            "outputs": {name: _answer(result, row) for name, result in zip(names, results, strict=True)},
            "scores": {name: by_row[row] for name, by_row in zip(names, scores, strict=True)},
        }
        if question.other_references:
            line["other_references"] = question.other_references
        lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    write_atomically(path, "".join(lines))


def _answer(result: Result, row: int) -> str | None:
    answers = result.examples.answers
    return answers[row] if answers else None


def _scores_by_row(result: Result) -> list[dict[str, Any]]:
    examples = result.examples
    counts = result.rows.targets()
    losses = [loss / count if count else None for loss, count in zip(examples.losses, counts, strict=True)]
    columns: dict[str, list[Any]] = {**examples.scores, "eval_loss": losses}
    return [
        {name: scores[row] for name, scores in columns.items() if _is_number(scores[row])} for row in range(len(losses))
    ]


def _is_number(score: float | None) -> bool:
    return score is not None and math.isfinite(score)
