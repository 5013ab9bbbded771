"""Prints what a study would train on."""

import itertools
import json
import sys
from typing import Any

import click

from sweeper.api.data import PreparedVariants, shown_examples
from sweeper.cli.printing.output import print_table, say, say_aside
from sweeper.data.prepared import Prepared
from sweeper.data.summary import Summary
from sweeper.wording import printable

_MOST_LABELS = 100
_COUNTS = ("examples", "tokens", "target_tokens", "shortest", "median", "longest")


def dump_examples(prepared: Prepared, split: str) -> None:
    """Prints a line of JSON for each example of a split. Warnings go to standard error."""
    summary = prepared.read_summary()
    if split not in summary.splits:
        raise click.BadParameter("this study has no test set. Set data.test.", param_hint="--dump")
    for line in summary.warnings():
        say_aside(line)
    for example in prepared.split(split).labelled(summary.encoder_decoder):
        sys.stdout.write(json.dumps(example) + "\n")


def print_data(variants: PreparedVariants, examples: int) -> None:
    """Prints each variant's counts and warnings, and its first training examples."""
    for label, prepared in variants.by_label.items():
        if not variants.is_plain:
            say(f"\n== {label}")
        _print_summary(prepared.read_summary())
        for number, stretches in enumerate(shown_examples(prepared, examples)):
            _print_example(number, stretches, variants.learns_from_rewards)


def _print_summary(summary: Summary) -> None:
    say(f"Read {sum(summary.rows.values()):,} rows as {summary.format}.")
    _print_counts(summary)
    if summary.train.classes:
        _print_labels(summary)
    if summary.head and summary.head.label_spread:
        mean, deviation = summary.head.label_spread
        say(f"\nThe training labels have a mean of {mean:.6g}, and a standard deviation of {deviation:.6g}.")
    for line in summary.warnings():
        say(line)
    if not summary.overlap:
        say("No prompt is in both train and eval.")


def _print_counts(summary: Summary) -> None:
    rows = []
    for name, split in summary.splits.items():
        rows.append([name, *(f"{getattr(split, count):,}" for count in _COUNTS)])
    print_table(["", *_COUNTS], rows)


def _print_labels(summary: Summary) -> None:
    """Prints how often each label occurs in each split, the commonest first."""
    counts = {name: split.classes or {} for name, split in summary.splits.items()}
    labels = sorted(counts["train"], key=lambda label: -counts["train"][label])
    if len(labels) > _MOST_LABELS:
        say(f"\n{len(labels):,} labels; the {_MOST_LABELS} commonest and rarest:")
        half = _MOST_LABELS // 2
        labels = labels[:half] + labels[-half:]
    else:
        say(f"\n{len(labels):,} labels:")
    rows = []
    for label in labels:
        rows.append([label, *(split_counts[label] for split_counts in counts.values())])
    print_table(["label", *counts], rows)


def _print_example(number: int, stretches: list[dict[str, Any]], learns_from_rewards: bool) -> None:
    if learns_from_rewards:
        say(f"\nTraining prompt {number}; a reference is in ⟦ ⟧, and is not trained on:")
    else:
        say(f"\nTraining example {number}; the loss falls on what is in ⟦ ⟧:")
    for side, side_stretches in itertools.groupby(stretches, lambda stretch: stretch.get("side")):
        if side:
            click.echo(f"{side}:")
        click.echo("".join(map(_marked, side_stretches)))


def _marked(stretch: dict[str, Any]) -> str:
    text = printable(stretch["text"])
    if stretch["target"]:
        return click.style(f"⟦{text}⟧", fg="green")
    return text
