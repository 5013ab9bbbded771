"""Numbers and hyperparameters as people read them."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

Say = Callable[[str], None]


def printable(text: str) -> str:
    """Control characters in users' text would otherwise act on the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda match: repr(match[0])[1:-1], text)


def value_text(value: Any) -> str:
    """Exact, since people copy it."""
    if isinstance(value, float):
        return f"{value:g}" if float(f"{value:g}") == value else repr(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def score_text(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if 0.01 <= abs(value) < 10_000 else f"{value + 0.0:.4g}"  # -0.0 + 0.0 is 0.0


def gain_text(gain: float, interval: Sequence[float] | None) -> str:
    """The end of a sentence."""
    if not interval:
        return f"{score_text(gain)}."
    low, high = interval
    doubt = "" if low > 0 else " It is not clearly better than no tuning."
    return f"{gain:.4f} (95% interval {low:.4f} to {high:.4f}).{doubt}"


def params_text(params: dict[str, Any]) -> str:
    return " ".join(f"{name}={value_text(value)}" for name, value in params.items())


def names_text(names: Sequence[str]) -> str:
    """Models or data, with local ones by their last part."""
    return ", ".join(name.rpartition("/")[2] if name.startswith("/") else name for name in names) or "-"


def duration_text(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
    )


def spending_text(spending: dict[str, Any]) -> str:
    budget, spent = spending["budget"], spending["spent"]
    amounts = spent, budget, max(0, budget - spent)
    if spending["budget_unit"] == "trials":
        return "{:.4g} of {:.4g} full trials spent, {:.4g} left".format(*(round(amount, 2) for amount in amounts))
    return "{} of {} of device time spent, {} left".format(*(duration_text(3600 * amount) for amount in amounts))


def often_cut_text(whose: str, limit: int | str) -> str:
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
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
