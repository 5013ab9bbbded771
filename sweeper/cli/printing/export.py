"""Prints what was exported."""

from typing import Any

from sweeper.cli.printing.answers import print_answers
from sweeper.cli.printing.output import say


def print_export(exported: dict[str, Any]) -> None:
    say(f"Exported trial {exported['trial']} to {exported['folder']}")
    for note in exported["notes"]:
        say(f"  {note}")
    if exported["merged_into"]:
        say(f"  Merged into the {exported['merged_into']} base model.")
        if exported["metric"] != "eval_loss":
            _print_merged_score(exported["metric"], before=exported["value"], after=exported["merged_value"])
        _print_merged_score("eval_loss", before=exported["eval_loss"], after=exported["merged_eval_loss"])
    if exported["pushed_to"]:
        say(f"  Uploaded to {exported['pushed_to']}")
    for sample in exported["samples"]:
        print_answers(sample, scores={})


def _print_merged_score(metric: str, *, before: float, after: float) -> None:
    say(f"  {metric} {before:.4f} before merging, {after:.4f} after")
