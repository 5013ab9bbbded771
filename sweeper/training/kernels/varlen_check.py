"""Whether variable-length attention gives the outputs and gradients of plain attention on this device."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sweeper.training.batching.packing import pack
from sweeper.training.batching.transfer import to_device
from sweeper.training.kernels import varlen
from sweeper.training.kernels.blocks import Blocks

_TOLERANCE = 0.03  # of a result's norm. bf16 rounds away a fifth of that
_WINDOWS = (None, 8)
# Longer than one of the kernel's tiles; one that shares a beginning; one that is all shared; and one on its own.
_SEQUENCES = [np.arange(300), np.append(np.arange(20), [0] * 150), np.arange(10), np.full(5, 7)]


def varlen_works(config: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Tries the kernel with the heads of the model that has this `config`."""
    heads = getattr(config, "num_attention_heads", None)
    if device.type not in varlen.DEVICE_TYPES or not heads:
        return False
    row = pack(_SEQUENCES, share=True)
    plain = Blocks(to_device(row.sources, device), to_device(row.places, device))
    fast = replace(plain, borders=varlen.Borders.of(row, device))
    try:
        states = _random_states(config, len(row.ids), dtype, device)
        errors = [_error(replace(fast, window=size), replace(plain, window=size), *states) for size in _WINDOWS]
    except (RuntimeError, TypeError, ValueError) as error:  # in fp32, or on a GPU from before Ampere
        print(f"Variable-length attention does not run here: {error!r}", flush=True)
        return False
    if all(error <= _TOLERANCE for error in errors):
        return True
    print(f"Variable-length attention is not used: it is off by {errors}.", flush=True)
    return False


def _random_states(config: Any, tokens: int, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """Returns queries, keys, values and the output's gradient."""
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    random = torch.Generator().manual_seed(0)
    counts = (heads, key_heads, key_heads, heads)
    return [torch.randn(tokens, count, width, generator=random).to(device, dtype) for count in counts]


def _error(fast: Blocks, plain: Blocks, *states: torch.Tensor) -> float:
    """Returns the largest relative error of the output and the three gradients."""
    found = _output_and_gradients(fast, *states)
    expected = _output_and_gradients(plain, *(tensor.float() for tensor in states))
    errors = [(ours - right).norm() / right.norm() for ours, right in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


@torch.enable_grad()
def _output_and_gradients(blocks: Blocks, query: Any, key: Any, value: Any, upstream: Any) -> list[torch.Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    module = SimpleNamespace(num_key_value_groups=query.shape[1] // key.shape[1])
    output = blocks.attend(module, *inputs, scaling=0.1)
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]
