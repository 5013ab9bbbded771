"""Attention over a packed row, for the cost of its examples alone.

Left to itself, PyTorch's attention scores every pair of tokens in the row and then masks most of them away. Here the
examples stand side by side for that one operation, while every other layer sees each token once and no padding.
"""

import contextlib
import functools
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sweeper.training import compat


@dataclass(frozen=True)
class Blocks:
    """Where a packed row's examples lie. It travels in the mask's place, so a checkpointed layer finds it again."""

    sources: torch.Tensor  # for each example and position, the token of the row that stands there
    places: torch.Tensor  # for each token of the row, a flat index of `sources` that holds it
    mask: torch.Tensor | None = None  # of one example, if it is more than causal


def take_over_sdpa() -> None:
    AttentionInterface.register("sdpa", _attend)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a graph for each new shape, and most batches have one


def by_example(blocks: Blocks) -> contextlib.AbstractContextManager[None]:
    """Makes a model attend within each example of a packed row.

    The row must begin with the longest example: its mask, sliding window and all, then serves the others too.
    """

    def first_examples_mask(**options: Any) -> Blocks:
        longest = blocks.sources.shape[1]
        mask = sdpa_mask(**options | {"q_length": longest, "kv_length": longest, "allow_is_causal_skip": False})
        if mask.equal(torch.ones_like(mask).tril()):  # the fastest kernels take no mask
            return blocks
        return replace(blocks, mask=mask)

    take_over_sdpa()
    return compat.sdpa_masks_from(first_examples_mask)


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> tuple[Any, Any]:
    if not isinstance(attention_mask, Blocks):
        return _sdpa(module, query, key, value, attention_mask, **options)
    blocks = attention_mask
    sources = blocks.sources.to(query.device)  # layers may lie on other GPUs
    mask = None if blocks.mask is None else blocks.mask.to(query.device)
    query, key, value = (_side_by_side(states, sources) for states in (query, key, value))
    output, _ = _sdpa(module, query, key, value, mask, **options)
    return output.flatten(0, 1).index_select(0, blocks.places.to(query.device))[None], None


def _side_by_side(states: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    """Turns the states of one packed row into a batch with a row for each example."""
    by_token = states.squeeze(0).transpose(0, 1)
    return by_token.index_select(0, sources.flatten()).unflatten(0, sources.shape).transpose(1, 2)


def _groups_heads_quickly(value: torch.Tensor) -> bool:
    """Tells whether a fast kernel takes heads that share their keys. On a GPU, only the flash kernel does."""
    return not value.is_cuda or (value.dtype != torch.float32 and _capability(value.device) >= 8)


@functools.cache
def _capability(device: torch.device) -> int:
    return int(torch.cuda.get_device_capability(device)[0])


def _sdpa(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[Any, Any]:
    if mask is None and key.shape[1] != query.shape[1] and not _groups_heads_quickly(value):
        group_size = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(group_size, 1)
        value = value.repeat_interleave(group_size, 1)
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # one that has no groups
    is_plain = options.get("softcap") is None and options.get("position_bias") is None
    if is_plain and value.is_cpu and value.dtype == torch.bfloat16:
        return _by_two_products(module, query, key, value, mask, **options), None
    return sdpa_attention_forward(module, query, key, value, mask, **options)


def _by_two_products(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> torch.Tensor:
    """Computes attention plainly, which in bf16 on the CPU takes a quarter of the time of PyTorch's own kernel."""
    batch, heads, length, width = query.shape
    grouped = (batch, key.shape[1], -1)  # heads that share their keys are stacked, so that no key is copied
    scores = (query.reshape(*grouped, width) @ key.transpose(2, 3)).view(batch, heads, length, -1)
    if mask is None:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool)
        is_causal = options.get("is_causal")
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        if is_causal and length > 1:
            mask = mask.tril()
    if mask.dtype == torch.bool:
        mask = scores.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(scores.dtype).min)
    weights = torch.add(mask, scores, alpha=options.get("scaling") or width**-0.5).softmax(-1).to(value.dtype)
    weights = torch.nn.functional.dropout(weights, options.get("dropout", 0.0))
    output = weights.view(*grouped, key.shape[2]) @ value
    return output.view(batch, heads, length, -1).transpose(1, 2).contiguous()
