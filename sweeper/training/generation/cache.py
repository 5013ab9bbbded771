"""Runs a causal model over a cache of fixed size, in which each row is at a position of its own.

The model itself is given no cache. Its new tokens lie in one packed row, and the keys and values are kept where its
layers hand them to attention.
"""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sweeper.training.batching.collator import Collator
from sweeper.training.batching.packing import pack
from sweeper.training.kernels import attention
from sweeper.training.kernels.attention import MaskRequest, OwnAttention

_ALIGNMENT = 16  # A GPU's attention kernel would copy a mask whose length is no multiple of this.
_UNGROUPED = SimpleNamespace(is_causal=False)


def _aligned(length: int) -> int:
    return math.ceil(length / _ALIGNMENT) * _ALIGNMENT


class CachedModel:
    def __init__(self, model: Any, collator: Collator, rows: int, length: int) -> None:
        self.model = model
        self.collator = collator
        self.rows = rows
        self.length = _aligned(length)
        self.caches: dict[tuple[Any, str], torch.Tensor] = {}  # each by row, head and position

    def read(self, first_row: int, sequences: list[np.ndarray], start: int) -> torch.Tensor:
        """Adds each sequence to a row, from position `start` on. Returns the logits after each one's last token."""
        row = pack(sequences, share=True)
        positions = row.positions + start
        tensor = self.collator.tensor
        where = _InCache(
            cached=self,
            first_row=first_row,
            positions=tensor(positions[row.sources]),
            span=_aligned(start + row.sources.shape[1]),
            sources=tensor(row.sources),
            places=tensor(row.places),
        )
        return self._logits(self.collator.row_inputs(row.ids, positions), where, tensor(row.sources[:, -1]))

    def step(self, tokens: torch.Tensor, positions: torch.Tensor, last_position: int) -> torch.Tensor:
        """Adds one token to each of the first rows, and returns the logits after it. No position is past the last."""
        ones = torch.ones_like(tokens, dtype=torch.bool)
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": ones[None]}
        where = _InCache(self, first_row=0, positions=positions[:, None], span=_aligned(last_position + 1))
        return self._logits(inputs, where, keep=0)

    def _logits(self, inputs: dict[str, Any], where: "_InCache", keep: torch.Tensor | int) -> torch.Tensor:
        with attention.attending_by(where):
            logits = self.model(**inputs, use_cache=False, logits_to_keep=keep).logits
        return logits[0].to(self.collator.device)

    def cache_for(self, module: Any, name: str, states: torch.Tensor) -> torch.Tensor:
        if (module, name) not in self.caches:
            _, heads, width = states.shape
            self.caches[module, name] = states.new_zeros(self.rows, heads, self.length, width)
        return self.caches[module, name]

    def spread_first_row(self, length: int) -> None:
        """Gives every row the first one's beginning."""
        for cache in self.caches.values():
            cache[1:, :, :length] = cache[:1, :, :length]

    def move(self, sources: list[int], targets: list[int], length: int) -> None:
        from_rows = self.collator.tensor(np.array(sources))
        to_rows = self.collator.tensor(np.array(targets))
        for cache in self.caches.values():
            used = cache[:, :, :length]
            used.index_copy_(0, to_rows.to(cache.device), used.index_select(0, from_rows.to(cache.device)))

    def clear(self, rows: slice, start: int) -> None:
        """Wipes rows from a position on. A mask hides what an earlier answer left there only if that is finite."""
        for cache in self.caches.values():
            cache[rows, :, start:] = 0


@dataclass(frozen=True)
class _InCache(OwnAttention):
    """Where a pass's tokens belong: in neighbouring rows of the cache, side by side."""

    cached: CachedModel
    first_row: int
    positions: torch.Tensor  # by row; a shorter one repeats its last
    span: int  # covers all of those
    sources: torch.Tensor | None = None  # as in `Blocks`. Without these two, each row has one token
    places: torch.Tensor | None = None
    mask: torch.Tensor | None = None

    def in_place_of(self, request: MaskRequest) -> "_InCache":
        if not request.is_plain:
            raise TypeError("this model's mask is more than causal with a window")
        distances = self.positions[:, None, :, None] - torch.arange(self.span, device=self.positions.device)
        mask = distances >= 0
        if request.window:
            mask &= distances < request.window
        return replace(self, mask=mask)

    def attend(self, module: Any, query: Any, key: Any, value: Any, **options: Any) -> torch.Tensor:
        assert self.mask is not None
        device = query.device  # layers may lie on other GPUs
        query, key, value = attention.in_working_dtype(query, key, value)
        keys = self._stored(module, "keys", key)
        values = self._stored(module, "values", value)
        mask = self.mask.to(device)
        if self.sources is None or self.places is None:
            # The heads that share their keys stand in for positions, so that no key is copied.
            grouped = query.unflatten(1, (key.shape[1], -1))
            return attention.sdpa(_UNGROUPED, grouped, keys, values, mask, **options).transpose(1, 2).flatten(1, 2)
        queries = attention.side_by_side(query, self.sources.to(device))
        output = attention.sdpa(module, queries, keys, values, mask, **options)
        return output.flatten(0, 1).index_select(0, self.places.to(device))

    def _stored(self, module: Any, name: str, states: torch.Tensor) -> torch.Tensor:
        """Writes the new tokens' states into the cache, and returns all that their rows hold."""
        rows = self.cached.cache_for(module, name, states)[self.first_row : self.first_row + len(self.positions)]
        if self.sources is None:
            by_row = states[:, :, None]
        else:
            by_row = attention.side_by_side(states, self.sources.to(states.device))
        rows.scatter_(2, self.positions.to(states.device)[:, None, :, None].expand_as(by_row), by_row)
        return rows[:, :, : self.span]
