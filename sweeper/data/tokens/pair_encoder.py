"""Tokenises preference pairs. Each side is tokenised as it would be for supervised tuning."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from sweeper.data.rows.examples import Preference
from sweeper.data.tokens.encoder import Batch, Encoder
from sweeper.data.tokens.token_files import Encoded

CUT_ALIKE = "pairs were dropped: their answers are equal as tokens, or after truncation"


def encode_pairs(
    encoder: Encoder, encode_by_row: Callable[[Batch], Iterator[list[Encoded]]], batch: Batch, has_head: bool
) -> Iterator[Encoded]:
    """Yields one example for each pair, with both sides in it. `encode_by_row` tokenises single answers."""
    sides: Batch = []
    for row, pair in batch:
        assert isinstance(pair, Preference)
        sides += [(row, pair.chosen), (row, pair.rejected)]
    encoded_sides = encode_by_row(sides)
    for row, _ in batch:
        chosen = next(encoded_sides)
        rejected = next(encoded_sides)
        if len(chosen) > 1 or len(rejected) > 1:
            raise row.error(
                "an answer of this pair has several turns, and the chat template rewrites the earlier ones. "
                "Make them a part of the prompt, or set model.chat_template."
            )
        if not chosen or not rejected:  # a side was dropped, and a note says why
            continue
        if chosen[0].ids == rejected[0].ids:
            encoder.note(CUT_ALIKE, row)
        else:
            yield _joined(chosen[0], rejected[0], has_head)


def _joined(chosen: Encoded, rejected: Encoded, has_head: bool) -> Encoded:
    return replace(
        chosen,
        ids=chosen.ids + rejected.ids,
        mask=chosen.mask + rejected.mask,
        rejected_start=len(chosen.ids),
        targets=1 if has_head else sum(chosen.mask),
    )
