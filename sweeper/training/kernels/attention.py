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
    """Travels through the model in the mask's place, so a checkpointed layer finds it again in the backward pass."""

    sources: torch.Tensor  # for each example and position, the token of the row that stands there
    places: torch.Tensor  # for each token of the row, a flat index of `sources` that holds it
    mask: torch.Tensor | None = None  # of one example, if it is more than causal


def take_over_sdpa() -> None:
    AttentionInterface.register("sdpa", _attend)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a graph for each new shape, and most batches have one


def by_example(blocks: Blocks) -> contextlib.AbstractContextManager[None]:
    """The row must begin with the longest example: its mask, sliding window and all, then serves the others too."""

    def first_examples_mask(**options: Any) -> Blocks:
        longest = blocks.sources.shape[1]
        mask = sdpa_mask(**options | {"q_length": longest, "kv_length": longest, "allow_is_causal_skip": False})
        # The fastest kernels take no mask.
        return replace(blocks, mask=None if mask.equal(torch.ones_like(mask).tril()) else mask)

    take_over_sdpa()
    return compat.sdpa_masks_from(first_examples_mask)


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> tuple[Any, Any]:
    if not isinstance(blocks := attention_mask, Blocks):
        return _sdpa(module, query, key, value, attention_mask, **options)
    sources, places = blocks.sources.to(query.device), blocks.places.to(query.device)  # layers may lie on other GPUs
    mask = None if blocks.mask is None else blocks.mask.to(query.device)
    query, key, value = (
        states.squeeze(0).transpose(0, 1).index_select(0, sources.flatten()).unflatten(0, sources.shape).transpose(1, 2)
        for states in (query, key, value)
    )
    output, _ = _sdpa(module, query, key, value, mask, **options)
    return output.flatten(0, 1).index_select(0, places)[None], None


def _groups_heads_quickly(value: torch.Tensor) -> bool:
    """On a GPU only the flash kernel and the quadratic one take heads that share their keys."""
    return not value.is_cuda or (value.dtype != torch.float32 and _capability(value.device) >= 8)


@functools.cache
def _capability(device: torch.device) -> int:
    return int(torch.cuda.get_device_capability(device)[0])


def _sdpa(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[Any, Any]:
    """In bf16 on the CPU, two plain products take a quarter of the time of PyTorch's own kernel."""
    unusual = any(options.get(name) is not None for name in ("softcap", "position_bias"))
    if mask is None and key.shape[1] != query.shape[1] and not _groups_heads_quickly(value):
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # one that has no groups
    if unusual or not (value.is_cpu and value.dtype == torch.bfloat16):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    batch, heads, length, width = query.shape
    grouped = (batch, key.shape[1], -1)  # heads that share their keys are stacked, so that no key is copied
    scores = (query.reshape(*grouped, width) @ key.transpose(2, 3)).view(batch, heads, length, -1)
    if mask is None:
        causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        mask = torch.ones(scores.shape[2:], dtype=torch.bool)
        mask = mask.tril() if causal and length > 1 else mask
    if mask.dtype == torch.bool:
        mask = scores.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(scores.dtype).min)
    weights = torch.add(mask, scores, alpha=options.get("scaling") or width**-0.5).softmax(-1).to(value.dtype)
    weights = torch.nn.functional.dropout(weights, options.get("dropout", 0.0))
    output = weights.view(*grouped, key.shape[2]) @ value
    return output.view(batch, heads, length, -1).transpose(1, 2).contiguous(), None
