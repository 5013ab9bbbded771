"""Takes over transformers' `sdpa` attention, so that a batch can bring an attention of its own in place of a mask."""

import abc
import contextlib
import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sweeper.training import compat


@dataclass(frozen=True)
class MaskRequest:
    """What a model says of the mask that it wants for one kind of its layers."""

    options: dict[str, Any]  # the arguments of `sdpa_mask`

    @property
    def window(self) -> int | None:
        """The number of tokens in its sliding window, if it has one."""
        size = self.options.get("local_size")
        is_sliding = size == getattr(self.options.get("config"), "sliding_window", None)
        return size if is_sliding else None

    @property
    def is_causal(self) -> bool:
        """Whether a token sees none after it."""
        return bool(self.options.get("allow_is_causal_skip"))

    @property
    def is_plain(self) -> bool:
        """Whether a token sees just those before it, as far back as any `window` goes."""
        return self.is_causal and self.options.get("local_size") == self.window

    def mask(self, **changes: Any) -> torch.Tensor | None:
        return sdpa_mask(**self.options | changes)


class OwnAttention(abc.ABC):
    """It travels to the layers in the mask's place, so a checkpointed layer finds it again.

    Give the model an attention mask of ones beside it. Without one, transformers waits for the device to tell it
    whether the row is packed.
    """

    @abc.abstractmethod
    def in_place_of(self, request: MaskRequest) -> "OwnAttention":
        """Returns what the layers get that asked for this mask."""

    @abc.abstractmethod
    def attend(self, module: Any, query: Any, key: Any, value: Any, **options: Any) -> torch.Tensor:
        """Takes one row's states by token and head, and returns the output in the same way."""


def take_over_sdpa() -> None:
    AttentionInterface.register("sdpa", _attend)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a graph for each new shape, and most batches have one


def attending_by(own: OwnAttention | None) -> contextlib.AbstractContextManager[None]:
    """Surrounds a model's call on one row that has its `own` attention, or else on rows that are padded at the end."""
    if own is None:
        return compat.sdpa_masks_from(lambda **options: _padded_rows_mask(MaskRequest(options)))
    take_over_sdpa()
    return compat.sdpa_masks_from(lambda **options: own.in_place_of(MaskRequest(options)))


def _padded_rows_mask(request: MaskRequest) -> torch.Tensor | None:
    """Never looks whether there is any padding, as transformers would: that waits for the device."""
    if request.is_causal:  # no token sees the padding after it, and the fastest kernel takes no mask
        return request.mask(attention_mask=None)
    return request.mask(allow_is_bidirectional_skip=False)


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> tuple[Any, Any]:
    if not isinstance(attention_mask, OwnAttention):
        return sdpa(module, query, key, value, attention_mask, **options), None
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return attention_mask.attend(module, query, key, value, **options)[None], None


def side_by_side(states: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    """Turns one row's states into a batch for `sdpa`, with a row for each of `sources`."""
    return states.index_select(0, sources.flatten()).unflatten(0, sources.shape).transpose(1, 2)


def in_working_dtype(*states: torch.Tensor) -> list[torch.Tensor]:
    """Casts them as autocast would for `sdpa`. Norms and rotary embeddings can leave them in fp32."""
    kind = states[-1].device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states[-1].dtype
    return [tensor.to(dtype) for tensor in states]


def adds_nothing_to_scores(options: dict[str, Any]) -> bool:
    return options.get("softcap") is None and options.get("position_bias") is None


def _groups_heads_quickly(value: torch.Tensor) -> bool:
    """Tells whether a fast kernel takes heads that share their keys. On a GPU, only the flash kernel does."""
    return not value.is_cuda or (value.dtype != torch.float32 and _capability(value.device) >= 8)


@functools.cache
def _capability(device: torch.device) -> int:
    return int(torch.cuda.get_device_capability(device)[0])


def sdpa(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> torch.Tensor:
    """Takes states by row, head and position, and returns the output by row, position and head."""
    if mask is None and key.shape[1] != query.shape[1] and not _groups_heads_quickly(value):
        group_size = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(group_size, 1)
        value = value.repeat_interleave(group_size, 1)
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # one that has no groups
    if adds_nothing_to_scores(options) and value.is_cpu and value.dtype == torch.bfloat16:
        return _by_two_products(module, query, key, value, mask, **options)
    output, _ = sdpa_attention_forward(module, query, key, value, mask, **options)
    return output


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
