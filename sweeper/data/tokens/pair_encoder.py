"""Preference pairs to tokens. Each side is tokenised as it would be for supervised tuning."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from sweeper.data.rows.examples import Example, Preference
from sweeper.data.rows.row import Row
from sweeper.data.tokens.encoder import Encoder
from sweeper.data.tokens.token_files import Encoded

Batch = list[tuple[Row, Example]]
CUT_ALIKE = "pairs were dropped: their answers are equal as tokens, or after truncation"


def encode_pairs(
    encoder: Encoder, each: Callable[[Batch], Iterator[list[Encoded]]], batch: Batch, has_head: bool
) -> Iterator[Encoded]:
    """`each` tokenises single answers."""
    pairs = [(row, pair) for row, pair in batch if isinstance(pair, Preference)]
    sides = each([(row, side) for row, pair in pairs for side in (pair.chosen, pair.rejected)])
    for (row, _), first, second in zip(pairs, sides, sides, strict=True):
        if len(first) > 1 or len(second) > 1:
            raise row.error(
                "an answer of this pair has several turns, and the chat template rewrites the earlier ones. "
                "Make them a part of the prompt, or set model.chat_template."
            )
        if first and second:
            chosen, rejected = first[0], second[0]
            if chosen.ids == rejected.ids:
                encoder.note(CUT_ALIKE, row)
                continue
            both = {"ids": chosen.ids + rejected.ids, "mask": chosen.mask + rejected.mask}
            yield replace(chosen, **both, extra=len(chosen.ids), targets=1 if has_head else sum(chosen.mask))  # type: ignore[arg-type]
