"""Attention over a packed row, for the cost of its examples alone.

Left to itself, PyTorch's attention scores every pair of tokens in the row and then masks most of them away. Here a
variable-length kernel takes the row as it is. Where there is none, the examples stand side by side for that one
operation. Either way, every other layer sees each token once and no padding.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from sweeper.training.kernels import attention, varlen
from sweeper.training.kernels.attention import MaskRequest, OwnAttention


@dataclass(frozen=True)
class Blocks(OwnAttention):
    """Where a packed row's examples lie. The longest comes first, so that its mask serves the others too."""

    sources: torch.Tensor  # for each example and position, the token of the row that stands there
    places: torch.Tensor  # for each token of the row, a flat index of `sources` that holds it
    borders: varlen.Borders | None = None  # if the variable-length kernel is to be used
    window: int | None = None
    mask: torch.Tensor | None = None  # of one example, where a window does not describe it

    def in_place_of(self, request: MaskRequest) -> "Blocks":
        if request.is_plain:
            return replace(self, window=request.window)
        longest = self.sources.shape[1]
        mask = request.mask(q_length=longest, kv_length=longest, attention_mask=None, allow_is_bidirectional_skip=False)
        return replace(self, mask=mask)

    def attend(self, module: Any, query: Any, key: Any, value: Any, **options: Any) -> torch.Tensor:
        if self.borders and self.mask is None and varlen.takes(query, value, options):
            longest = self.sources.shape[1]
            return varlen.attend(query, key, value, self.borders, longest, self.window, options.get("scaling"))
        sources = self.sources.to(query.device)  # layers may lie on other GPUs
        query, key, value = (attention.side_by_side(states, sources) for states in (query, key, value))
        output = attention.sdpa(module, query, key, value, self._mask_on(query.device), **options)
        return output.flatten(0, 1).index_select(0, self.places.to(query.device))

    def _mask_on(self, device: torch.device) -> torch.Tensor | None:
        """Returns None for one that is just causal: the fastest kernels take no mask."""
        if self.mask is not None:
            return self.mask.to(device)
        longest = self.sources.shape[1]
        if self.window is None or longest <= self.window:
            return None
        return torch.ones(1, 1, longest, longest, dtype=torch.bool, device=device).tril().triu(1 - self.window)
