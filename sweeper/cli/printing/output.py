"""Writes lines, tables and JSON to the terminal or a pipe."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from sweeper.wording import printable, score_rows


def print_json(value: Any) -> None:
    indent = 1 if sys.stdout.isatty() else None
    click.echo(json.dumps(value, indent=indent, allow_nan=False))


def say(line: str) -> None:
    click.echo(printable(line))


def say_aside(line: str) -> None:
    """Prints a line on standard error, for when a program reads standard output."""
    click.echo(printable(line), err=True)


def print_scores(columns: Mapping[str, Mapping[str, float | None]]) -> None:
    """Prints a column for each model, and a row for each metric of the first."""
    print_table(["", *columns], score_rows(columns))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in [titles, *rows]]
    if sys.stdout.isatty():
        _print_folded_table(cells)
    else:
        _print_unfolded_table(cells)


def _print_unfolded_table(cells: list[list[str]]) -> None:
    """Prints one line for each row, however long, for grep."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        click.echo("  ".join(padded).rstrip())


def _print_folded_table(cells: list[list[str]]) -> None:
    """Prints a table that fits the terminal's width."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    titles, *rows = cells
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)
