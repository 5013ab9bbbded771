"""Shorter ways through the linear layers of a model that is not sharded. The mathematics stays the same."""

import functools
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora.bnb import Linear4bit as LoraLinear4bit
from torch.nn.functional import linear

from sweeper.sizing import ladder
from sweeper.spec.settings import Model
from sweeper.training import compat


def unpack_once(model: Any, settings: Model, spare_bytes: int) -> None:
    """Keeps the 4-bit layers' weights dequantised, if there is memory to spare."""
    layers = [module for module in model.modules() if isinstance(module, Linear4bit)]
    if ladder.stays_unpacked(settings, sum(layer.in_features * layer.out_features for layer in layers), spare_bytes):
        for layer in layers:
            weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state).to(layer.compute_dtype)
            bias = None if layer.bias is None else layer.bias.detach().to(weight.dtype)
            layer.forward = functools.partial(_unpacked, weight, bias)


def _unpacked(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return linear(inputs.to(weight.dtype), weight, bias).to(inputs.dtype)


def fuse_adapters(model: Any) -> None:
    """Gives plain LoRA layers a `forward` in which one product does PEFT's copying, scaling and adding."""
    for layer in model.modules():
        if type(layer) in (LoraLinear, LoraLinear4bit) and not layer.lora_variant:
            (name,) = layer.active_adapters
            down = layer.lora_A[name]
            up = layer.lora_B[name]
            dropout = layer.lora_dropout[name]
            if isinstance(dropout, torch.nn.Identity):
                dropout = None
            layer.forward = functools.partial(adapted, layer.base_layer, down, up, dropout, layer.scaling[name])


def adapted(base: Any, down: Any, up: Any, dropout: Any, scaling: float, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    output = base(rows)
    if dropout is not None:
        rows = dropout(rows)
    low = linear(rows, down.weight.to(rows.dtype)).to(output.dtype)
    # Autograd forbids changing a view that a custom function returned, as bitsandbytes' may be.
    add = torch.addmm if compat.is_view(output) else torch.Tensor.addmm_
    output = add(output, low, up.weight.to(output.dtype).t(), alpha=scaling)
    return output.view(*inputs.shape[:-1], output.shape[-1])
