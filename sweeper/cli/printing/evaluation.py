"""Prints several models' scores on one file, and their gains."""

from typing import Any

from sweeper.cli.printing.output import print_table, say
from sweeper.wording import paired_gain_text, score_text


def print_evaluation(evaluation: dict[str, Any]) -> None:
    results = evaluation["results"]
    say(_counts(evaluation))
    rows = []
    for metric, untuned in evaluation["untuned"].items():
        rows.append([metric, score_text(untuned), *(_cell(result, metric) for result in results)])
    print_table(["", "untuned", *(result["target"] for result in results)], rows)
    if any(result["not_comparable"] for result in results):
        say("A score in brackets is on a scale of its own, as with another tokenizer, and is not compared.")
    for result in results:
        for line in _gain_lines(result, evaluation["metric"], first=results[0]["target"]):
            say(line)
    for note in evaluation["notes"]:
        say(note)


def _counts(evaluation: dict[str, Any]) -> str:
    line = f"Scored on {evaluation['examples']:,} rows."
    if evaluation["left_out"]:
        line += f" {evaluation['left_out']:,} more are left out, since a target was trained on their prompts."
    if evaluation["dropped"]:
        line += f" {evaluation['dropped']:,} more were dropped in reading."
    return line


def _cell(result: dict[str, Any], metric: str) -> str:
    text = score_text(result["metrics"].get(metric))
    return f"({text})" if metric in result["not_comparable"] else text


def _gain_lines(result: dict[str, Any], objective: str, first: str) -> list[str]:
    """Gives the gains in the first target's metric, or where that is not comparable, in one that is."""
    name = result["target"]
    gains = result["gains"]
    if not gains:
        return [f"{name} has no score that can be compared with the others."]
    metric = objective if objective in gains else next(iter(gains))
    lines = [
        f"{name} against the untuned model: {paired_gain_text(gains[metric], metric, result['intervals'][metric])}."
    ]
    if over_first := (result["gain_over_first"] or {}).get(metric):
        lines.append(f"{name} against {first}: {paired_gain_text(over_first['gain'], metric, over_first['interval'])}.")
    return lines
