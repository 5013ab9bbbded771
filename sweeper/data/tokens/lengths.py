"""The limits on a row's length, and what becomes of a row that is past one."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sweeper.errors import InputError
from sweeper.models import architectures
from sweeper.spec.objectives import RowKind
from sweeper.spec.settings import Data

UNLIMITED = 2**20  # tokens, for a model that states no context
MOST_LOST = 0.05  # of a source's rows, under `too_long: auto`


@dataclass(frozen=True)
class Limits:
    """`data`'s settings on length, with each `auto` settled."""

    max_length: int
    max_prompt_length: int | None
    max_completion_length: int | None
    too_long: str  # truncate, drop or error: for a row that is neither split nor shortened
    splits_text: bool
    keeps_turns: bool  # a chat keeps the whole turns that fit

    @classmethod
    def of(cls, data: Data, rows: RowKind, config: architectures.Config, tokenizer: Any) -> "Limits":
        if data.max_length == "auto":
            max_length = architectures.context_length(config) or int(min(tokenizer.model_max_length, UNLIMITED))
        else:
            max_length = data.max_length
        too_long: str = data.too_long
        if too_long == "auto":
            too_long = "truncate" if rows == "labels" else "drop"
        return cls(
            max_length,
            data.max_prompt_length,
            data.max_completion_length,
            too_long,
            splits_text=data.too_long in ("auto", "split"),
            keeps_turns=data.too_long == "auto" and rows == "completions",
        )

    def exceeded(self, lengths: dict[str, int]) -> str | None:
        """The first limit that a row is past. `lengths` are in tokens, by the name of their limit."""
        for name, length in lengths.items():
            limit = getattr(self, name)
            if limit is not None and length > limit:
                return name
        return None


def refuse_large_loss(data: Data, limits: Limits, passed: Collection[str], dropped: dict[str, Any], rows: int) -> None:
    """`dropped` is the note on the rows that `passed` those limits. With many gone, the user must choose."""
    if data.too_long != "auto" or dropped["count"] <= MOST_LOST * rows:
        return
    bounds = []
    for name in sorted(passed):
        whose = "the model's context, " if getattr(data, name) == "auto" else ""
        bounds.append(f"data.{name} ({whose}{getattr(limits, name):,} tokens)")
    raise InputError(
        f"data.{dropped['source']}: {dropped['count']:,} of {rows:,} rows are longer than {' or '.join(bounds)}, "
        f"which is over {MOST_LOST:.0%} (first: {dropped['first']}).\n"
        "  Raise the limit if the model allows it. Or set data.too_long: drop to leave those rows out, or "
        "data.too_long: truncate to cut them."
    )
