"""PyTorch's variable-length attention: the flash kernel on a packed row, with no mask and no flash-attn package."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn

from sweeper.training.batching.packing import Row
from sweeper.training.batching.transfer import to_device
from sweeper.training.kernels import attention

DEVICE_TYPES = ("cuda",)
_WIDEST_HEAD = 256
# Where it has this switch, it refuses heads that share their keys unless it is on.
_SHARED_KEYS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@dataclass(frozen=True)
class Borders:
    """Where each example's queries and keys begin and end.

    An example that shares its beginning has queries only for the rest, and keys for all. The kernel aligns their ends.
    """

    queries: torch.Tensor  # in the row
    keys: torch.Tensor  # in `key_sources`
    key_sources: torch.Tensor  # the row's tokens, for one whole example after another

    @classmethod
    def of(cls, row: Row, device: torch.device) -> "Borders":
        examples, longest = row.sources.shape
        own_tokens = np.bincount(row.places // longest, minlength=examples)
        has_queries = own_tokens > 0  # an example may be all shared
        lengths = row.positions[row.sources[:, -1]] + 1
        is_key = (np.arange(longest) < lengths[:, None]) & has_queries[:, None]
        return cls(
            queries=to_device(np.cumsum([0, *own_tokens[has_queries]], dtype=np.int32), device),
            keys=to_device(np.cumsum([0, *lengths[has_queries]], dtype=np.int32), device),
            key_sources=to_device(row.sources[is_key], device),
        )


def takes(query: torch.Tensor, value: torch.Tensor, options: dict[str, Any]) -> bool:
    """Tells whether the kernel can compute this layer's attention."""
    width = query.shape[-1]
    has_its_heads = width == value.shape[-1] and width <= _WIDEST_HEAD and width % 8 == 0
    return has_its_heads and attention.adds_nothing_to_scores(options) and not options.get("dropout")


def attend(
    query: Any, key: Any, value: Any, borders: Borders, longest: int, window: int | None, scale: float | None
) -> torch.Tensor:
    """Takes states by token and head. Each token sees itself and those before it in its example, within the window."""
    device = query.device  # layers may lie on other GPUs
    key_sources = borders.key_sources.to(device)
    query, key, value = attention.in_working_dtype(query, key, value)  # autocast does not know this kernel
    return varlen_attn(
        query.contiguous(),
        key.index_select(0, key_sources),
        value.index_select(0, key_sources),
        borders.queries.to(device),
        borders.keys.to(device),
        longest,
        longest,
        scale=scale,
        window_size=(-1 if window is None else window - 1, 0),
        **_SHARED_KEYS,
    )
