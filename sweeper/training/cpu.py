"""What makes training faster on the CPU alone. None of it changes a number."""

import ctypes
import functools
import platform
from typing import Any

import psutil
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_MOST_UNPACKED_BYTES = 2**31


def keep_freed_memory() -> None:
    """glibc hands each step's activations back to the kernel, which must then zero them again for the next step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**25)


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def unpack_once(model: Any) -> None:
    """bitsandbytes unpacks each 4-bit weight twice a step. A small model's can simply stay unpacked."""
    layers = [module for module in model.modules() if isinstance(module, Linear4bit)]
    size = sum(layer.in_features * layer.out_features * layer.compute_dtype.itemsize for layer in layers)
    if size <= min(_MOST_UNPACKED_BYTES, psutil.virtual_memory().available / 10):
        for layer in layers:
            weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state).to(layer.compute_dtype)
            layer.forward = functools.partial(_linear, weight, layer.bias)


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    bias = None if bias is None else bias.to(weight.dtype)
    return torch.nn.functional.linear(inputs.to(weight.dtype), weight, bias).to(inputs.dtype)
