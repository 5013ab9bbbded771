"""Prints models' answers beside their prompts and references."""

from typing import Any

from sweeper.cli.printing.output import say
from sweeper.wording import printable, score_text

_PROMPT_ENDS = 400  # characters that are shown of each end of a long prompt


def print_samples(rows: list[dict[str, Any]], most: int) -> None:
    """Prints the first rows of `Study.samples`, and says how to see the others."""
    for row in rows[:most]:
        texts = {"prompt": row["prompt"], "reference": row["reference"]}
        if "other_references" in row:
            texts["also right"] = "\n".join(row["other_references"])
        texts["untuned"] = row["untuned"]
        texts |= {f"trial {number}": answer for number, answer in row["outputs"].items()}
        scores = {f"trial {number}": trial_scores for number, trial_scores in row["scores"].items()}
        print_answers(texts, scores)
    if most < len(rows):
        say(f"\n{most} of {len(rows)}. For the others, add --all or --worst K.")


def print_answers(texts: dict[str, str | None], scores: dict[str, dict[str, float]]) -> None:
    """Prints one example's texts with their labels, and under each its scores.

    Every line of a text stands behind a bar, so that none can pass for a label or for sweeper's own words.
    """
    width = max(map(len, texts))
    margin = " " * width
    say("")
    for label, text in texts.items():
        if label == "reference" and text == "":  # a row of `grpo` need have none
            continue
        first_line, *other_lines = _lines_of(label, text)
        say(f"{label:<{width}} | {first_line}")
        for line in other_lines:
            say(f"{margin} | {line}")
        if scores.get(label):
            listed = ", ".join(f"{name} {score_text(value)}" for name, value in scores[label].items())
            say(f"{margin}   ({listed})")


def _lines_of(label: str, text: str | None) -> list[str]:
    """Returns at least one line. A long prompt loses its middle."""
    if text is None:
        return ["(none stored)"]
    text = text.strip()
    if label == "prompt" and len(text) > 2 * _PROMPT_ENDS:
        text = f"{text[:_PROMPT_ENDS]} [...] {text[-_PROMPT_ENDS:]}"
    return printable(text).splitlines() or [""]
