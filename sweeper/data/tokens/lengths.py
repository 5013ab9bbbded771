"""Settles the limits on a row's length, and what becomes of a row that is past one."""

from dataclasses import dataclass
from typing import Any

from sweeper.data.notes import Note
from sweeper.errors import InputError
from sweeper.models import architectures
from sweeper.spec.objectives import RowKind
from sweeper.spec.settings import Data

UNLIMITED = 2**20  # tokens, for a model that states no context
MOST_LOST = 0.05  # of a source's rows, under `too_long: auto`


@dataclass(frozen=True)
class Lengths:
    """Counts a row's tokens. Plain text has neither a prompt nor a completion."""

    total: int
    prompt: int = 0
    completion: int = 0


@dataclass(frozen=True)
class Excess:
    """Says which limit a row is past."""

    setting: str  # the limit's name under `data`
    limit: int
    length: int


@dataclass(frozen=True)
class Limits:
    """Holds `data`'s settings on length, with each `auto` settled."""

    max_length: int
    max_prompt_length: int | None
    max_completion_length: int | None
    too_long: str  # truncate, drop or error: for a row that is neither split nor shortened
    splits_text: bool
    keeps_turns: bool  # a chat keeps the whole turns that fit
    cuts_prompts: bool  # a prompt that is past `max_prompt_length` loses its start
    has_one_prompt: bool  # as a pair has, even where its answers are of several turns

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
            max_length=max_length,
            max_prompt_length=data.max_prompt_length,
            max_completion_length=data.max_completion_length,
            too_long=too_long,
            splits_text=data.too_long in ("auto", "split"),
            keeps_turns=data.too_long == "auto" and rows == "completions",
            cuts_prompts=data.too_long in ("auto", "truncate"),
            has_one_prompt=rows != "completions",
        )

    def exceeded(self, lengths: Lengths) -> Excess | None:
        """Returns the first limit that a row is past, or None if it fits."""
        for setting, limit, length in (
            ("max_prompt_length", self.max_prompt_length, lengths.prompt),
            ("max_completion_length", self.max_completion_length, lengths.completion),
            ("max_length", self.max_length, lengths.total),
        ):
            if limit is not None and length > limit:
                return Excess(setting, limit, length)
        return None


def refuse_large_loss(data: Data, rows: RowKind, exceeded: dict[str, int], dropped: Note, row_count: int) -> None:
    """Stops if `too_long: auto` has dropped so many rows that the user must choose.

    `exceeded` holds the limits that rows were past, by their settings' names, and `dropped` counts those rows.
    """
    if data.too_long != "auto" or dropped.count <= MOST_LOST * row_count:
        return
    bounds = []
    for setting, limit in sorted(exceeded.items()):
        size = f"{limit:,} tokens"
        if getattr(data, setting) == "auto":
            size = f"the model's context, {size}"
        bounds.append(f"data.{setting} ({size})")
    fixes = "Raise the limit if the model allows it. Or set data.too_long: drop to leave those rows out"
    if "max_prompt_length" in exceeded:
        fixes = f"A system prompt, tools and the template's own tokens are never cut. {fixes}"
    elif rows != "prompts":
        fixes += ", or data.too_long: truncate to cut their answers"
    if "max_length" in exceeded and data.max_prompt_length is None:
        fixes += ". If it is their prompts that are long, set data.max_prompt_length, which cuts off a prompt's start"
    raise InputError(
        f"data.{dropped.source}: {dropped.count:,} of {row_count:,} rows are longer than {' or '.join(bounds)}, "
        f"which is over {MOST_LOST:.0%} (first: {dropped.first}).\n  {fixes}."
    )
