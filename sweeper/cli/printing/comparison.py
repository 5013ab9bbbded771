"""Prints several studies' winners side by side."""

from collections.abc import Callable
from typing import Any

from sweeper.cli.printing.output import print_table, say
from sweeper.wording import names_text, paired_gain_text, score_text, value_text


def print_comparison(winners: list[dict[str, Any]]) -> None:
    _print_columns(winners)
    first, *others = winners
    for winner in others:
        say(f"{winner['study']} against {first['study']}: {_gain_text(winner['against_first'])}.")
    for winner in winners:
        for warning in winner["warnings"]:
            say(f"{winner['study']}: {warning}")


def _print_columns(winners: list[dict[str, Any]]) -> None:
    rows = [
        ["model", *(names_text([winner["model"]]) for winner in winners)],
        ["data", *(names_text(winner["data"]) for winner in winners)],
        ["winner", *(f"trial {winner['trial']}" for winner in winners)],
        *_rows_by_name([winner["params"] for winner in winners], value_text),
        *_rows_by_name([winner["scores"] for winner in winners], score_text),
    ]
    print_table(["", *(winner["study"] for winner in winners)], rows)


def _rows_by_name(columns: list[dict[str, Any]], text_of: Callable[[Any], str]) -> list[list[str]]:
    """Returns a row for each name that any column has."""
    rows = []
    for name in dict.fromkeys(name for column in columns for name in column):
        cells = [text_of(column[name]) if name in column else "-" for column in columns]
        rows.append([name, *cells])
    return rows


def _gain_text(paired: dict[str, Any] | None) -> str:
    if paired is None:
        return "they share no eval set and metric, so their scores cannot be compared"
    return paired_gain_text(paired["gain"], paired["metric"], paired["interval"])
