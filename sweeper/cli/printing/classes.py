"""Prints where a classifier fails."""

from sweeper.cli.printing.output import print_table, say
from sweeper.results.classes import ClassReport

_MOST_CONFUSIONS = 5


def print_classes(report: ClassReport, most: int | None) -> None:
    """Prints the `most` worst classes, or all, and then the commonest confusions."""
    shown = report.worst_first()[:most]
    if len(shown) < len(report.classes):
        say(f"The {len(shown)} worst of {len(report.classes):,} classes on the eval set (sweeper best has all):")
    else:
        say("Each class on the eval set, the worst first:")
    rows = []
    for scores in shown:
        shares = [f"{share:.3f}" for share in (scores.precision, scores.recall, scores.f1)]
        rows.append([scores.label, *shares, scores.count, scores.predicted or "never"])
    print_table(["label", "precision", "recall", "f1", "count", "predicted"], rows)
    confusions = report.confusions()[:_MOST_CONFUSIONS]
    if confusions:
        say("Commonest confusions:")
    for confusion in confusions:
        say(f"  {confusion.label} as {confusion.prediction}: {confusion.count:,}")
