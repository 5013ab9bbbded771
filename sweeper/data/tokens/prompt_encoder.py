"""Tokenises the rows of `grpo`. A prompt and its reference are tokenised as they would be for supervised tuning."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from sweeper.data.rows.examples import Prompt
from sweeper.data.tokens.encoder import Batch
from sweeper.data.tokens.token_files import Encoded


def encode_prompts(encode_by_row: Callable[[Batch], Iterator[list[Encoded]]], batch: Batch) -> Iterator[Encoded]:
    """Yields an example for each row that is not dropped. One without a reference has no target."""
    prompts = [(row, prompt) for row, prompt in batch if isinstance(prompt, Prompt)]
    encoded_rows = encode_by_row([(row, prompt.exchange) for row, prompt in prompts])
    for (row, prompt), encoded in zip(prompts, encoded_rows, strict=True):
        for example in encoded:
            assert example.asked is not None
            asked = example.asked._replace(place=row.place, given=prompt.given)
            yield replace(example if prompt.has_reference else _without_answer(example), asked=asked)


def _without_answer(example: Encoded) -> Encoded:
    length = example.prompt_length
    return replace(example, ids=example.ids[:length], mask=[False] * length, answer="", answer_bytes=0)
