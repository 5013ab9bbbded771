"""Scorers for text_to_sql.yaml. Each takes the lists that it names, and returns a number for each answer."""

import contextlib
import sqlite3
from collections import Counter

READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
MOST_STEPS = 1_000_000


def rows_of(query: str, *setup: str) -> Counter | None:
    """Returns the rows that the query gives, or None if it does not run.

    A model wrote the query, so it may only read, in memory, and for a limited number of steps.
    """
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        for script in setup:
            database.executescript(script)
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READS else sqlite3.SQLITE_DENY)
        database.set_progress_handler(lambda: True, MOST_STEPS)
        try:
            result = database.execute(query)
            return Counter(result) if result.description else None
        except (sqlite3.Error, ValueError):
            return None


def valid_sql(completions: list[str], schema: list[str]) -> list[bool]:
    return [rows_of(*each) is not None for each in zip(completions, schema, strict=True)]


def same_rows(completions: list[str], references: list[str], schema: list[str], contents: list[str]) -> list[bool]:
    """Returns whether each answer gives the same rows as its reference, in any order."""
    scores = []
    for said, meant, *setup in zip(completions, references, schema, contents, strict=True):
        if (wanted := rows_of(meant, *setup)) is None:
            raise ValueError(f"this reference does not run: {meant}")
        scores.append(rows_of(said, *setup) == wanted)
    return scores
