"""Attention over a packed row, for the cost of its examples alone.

Left to itself, PyTorch's attention scores every pair of tokens in the row and then masks most of them away. Here the
examples stand side by side for that one operation, while every other layer sees each token once and no padding.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask


@dataclass(frozen=True)
class Blocks:
    """Travels through the model in the mask's place, so a checkpointed layer finds it again in the backward pass."""

    sources: torch.Tensor  # for each example and position, the token of the row that stands there
    places: torch.Tensor  # for each token of the row, a flat index of `sources` that holds it
    mask: torch.Tensor | None = None  # of one example, if it is more than causal


@contextlib.contextmanager
def by_example(blocks: Blocks) -> Iterator[None]:
    """The row must begin with the longest example: its mask, sliding window and all, then serves the others too."""

    def first_examples_mask(**options: Any) -> Blocks:
        longest = blocks.sources.shape[1]
        mask = sdpa_mask(**options | {"q_length": longest, "kv_length": longest, "allow_is_causal_skip": False})
        # The fastest kernels take no mask.
        return replace(blocks, mask=None if mask.equal(torch.ones_like(mask).tril()) else mask)

    AttentionInterface.register("sdpa", _attend)
    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = first_examples_mask
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> tuple[Any, Any]:
    if not isinstance(blocks := attention_mask, Blocks):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    side_by_side = (
        states.squeeze(0).transpose(0, 1).index_select(0, blocks.sources.flatten()).unflatten(0, blocks.sources.shape)
        for states in (query, key, value)
    )
    output, _ = sdpa_attention_forward(
        module, *(states.transpose(1, 2) for states in side_by_side), blocks.mask, **options
    )
    return output.flatten(0, 1).index_select(0, blocks.places)[None], None
