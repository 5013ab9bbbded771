"""Writes numbers and hyperparameters as people read them."""

import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Say = Callable[[str], None]  # shows the user one line

_SECONDS_BETWEEN_LINES = 2.0
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class ProgressLines:
    """Says how far long work is: at each tenth of a stage, unless the last line was moments ago."""

    def __init__(self, say: Say) -> None:
        self.say = say
        self.tenths: dict[str, int] = {}  # by stage, how many were done at its last line
        self.said_at = time.monotonic()

    def show(self, stage: str, share: float) -> None:
        tenths = int(10 * share)
        if tenths > self.tenths.get(stage, 0) and time.monotonic() - self.said_at > _SECONDS_BETWEEN_LINES:
            self.tenths[stage] = tenths
            self.said_at = time.monotonic()
            self.say(f"  {stage}: {share:.0%}")


def printable(text: str) -> str:
    """Escapes the control characters in a user's text, which would otherwise act on the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def value_text(value: Any) -> str:
    """Returns a hyperparameter's value without rounding, since people copy it."""
    if isinstance(value, str):
        return value
    if not isinstance(value, float):
        return json.dumps(value, ensure_ascii=False)
    short = f"{value:g}"
    if float(short) == value:
        return short
    return repr(value)


def score_text(value: float | None) -> str:
    """Returns a score with four decimals, or with four digits if it is very small or very large."""
    if value is None:
        return "-"
    if 0.01 <= abs(value) < 10_000:
        return f"{value:.4f}"
    return f"{value + 0.0:.4g}"  # -0.0 + 0.0 is 0.0


def score_rows(columns: Mapping[str, Mapping[str, float | None]]) -> list[list[str]]:
    """Returns a table's row for each metric of the first column: its name, and each column's score."""
    rows = []
    for metric in next(iter(columns.values())):
        rows.append([metric, *(score_text(scores.get(metric)) for scores in columns.values())])
    return rows


def gain_text(gain: float, interval: Sequence[float] | None) -> str:
    """Returns the end of a sentence that gives the gain over no tuning, with its interval if there is one."""
    if not interval:
        return f"{score_text(gain)}."
    low, high = interval
    text = f"{gain + 0.0:.4f} (95% interval {low:.4f} to {high:.4f})."  # never -0.0
    if low > 0:
        return text
    return f"{text} It is not clearly better than no tuning."


def paired_gain_text(gain: float, metric: str, interval: Sequence[float] | None) -> str:
    """Returns the words for one tuned model's gain over another."""
    text = f"a gain of {score_text(gain)} in {metric}"
    if interval:
        low, high = interval
        text += f" (95% interval {score_text(low)} to {score_text(high)})"
        if low <= 0 <= high:
            text += ", so they cannot be told apart"
    return text


def params_text(params: dict[str, Any]) -> str:
    return " ".join(f"{name}={value_text(value)}" for name, value in params.items())


def names_text(names: Sequence[str]) -> str:
    """Lists models or datasets, and shortens an absolute path to its last part."""
    shown = []
    for name in names:
        if name.startswith("/"):
            name = name.rpartition("/")[2]
        shown.append(name)
    return ", ".join(shown) or "-"


def duration_text(seconds: float | None) -> str:
    """Returns a duration such as 2h05m, 3m07s or 42s."""
    if seconds is None:
        return "-"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        hours, minutes = divmod(minutes, 60)
        return f"{hours}h{minutes:02}m"
    if minutes:
        return f"{minutes}m{seconds:02}s"
    return f"{seconds}s"


@dataclass(frozen=True)
class Spending:
    """What a study has spent of its budget. `status --json` has these fields under the same names."""

    budget: float | None
    spent: float
    budget_unit: str  # trials or device_hours


def spending_text(spending: Spending) -> str:
    """Says how much is spent and how much is left, for a study that has a budget."""
    assert spending.budget is not None
    budget = spending.budget
    spent = spending.spent
    left = max(0, budget - spent)
    if spending.budget_unit == "trials":
        return f"{round(spent, 2):.4g} of {round(budget, 2):.4g} full trials spent, {round(left, 2):.4g} left"
    return f"{_hours_text(spent)} of {_hours_text(budget)} of device time spent, {_hours_text(left)} left"


def _hours_text(hours: float) -> str:
    return duration_text(3600 * hours)


def often_cut_text(whose: str, limit: int | str) -> str:
    """Returns the warning that many answers reached the `limit` of new tokens. `whose` begins its first sentence."""
    if limit == "auto":
        return (
            f"{whose} answers ran on far past the longest reference, and were cut off. They are scored as they stand. "
            "See them with sweeper samples. If they need the room, start a new study with "
            "sweep.generation.max_new_tokens."
        )
    return (
        f"{whose} answers were cut off at sweep.generation.max_new_tokens ({limit}), and are scored as they stand. "
        "See them with sweeper samples. If they need the room, start a new study with a higher limit."
    )


def size_text(size: float) -> str:
    """Returns a number of bytes in GiB, or in MiB if it is less than one."""
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.1f} MiB"
