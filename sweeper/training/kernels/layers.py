"""A shorter way through the LoRA layers of a model that is not sharded. The mathematics stays the same."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora.bnb import Linear4bit as LoraLinear4bit
from torch.nn.functional import linear

from sweeper.training import compat


def lora_layers(model: Any) -> Iterator[tuple[Any, str]]:
    """Yields each linear layer that has an adapter, with the adapter's name."""
    for layer in model.modules():
        if type(layer) in (LoraLinear, LoraLinear4bit):
            (name,) = layer.active_adapters
            yield layer, name


def fuse_adapters(model: Any) -> None:
    """Gives plain LoRA layers a `forward` in which one product does PEFT's copying, scaling and adding."""
    for layer, name in lora_layers(model):
        if layer.lora_variant:
            continue
        down = layer.lora_A[name]
        up = layer.lora_B[name]
        dropout = layer.lora_dropout[name]
        if isinstance(dropout, torch.nn.Identity):
            dropout = None
        layer.forward = FusedAdapter(layer.base_layer, down, up, dropout, layer.scaling[name]).forward


class FusedAdapter:
    """Its `forward` stands in for a layer's. The compiler would tell a partial by its identity, and compile each."""

    def __init__(self, base: Any, down: Any, up: Any, dropout: Any, scaling: float) -> None:
        self.base = base
        self.down = down
        self.up = up
        self.dropout = dropout
        self.scaling = scaling
        self.scaling_tensor = torch.full((), scaling, device=up.weight.device)  # a number would be compiled in

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        output = self.base(rows)
        if self.dropout is not None:
            rows = self.dropout(rows)
        low = linear(rows, self.down.weight.to(rows.dtype)).to(output.dtype)
        up_weight = self.up.weight.to(output.dtype).t()
        if torch.compiler.is_compiling():
            output = torch.addmm(output, low * self.scaling_tensor, up_weight)
        elif compat.is_view(output):  # Autograd forbids changing a view that a custom function returned.
            output = torch.addmm(output, low, up_weight, alpha=self.scaling)
        else:
            output.addmm_(low, up_weight, alpha=self.scaling)
        return output.view(*inputs.shape[:-1], output.shape[-1])


@contextlib.contextmanager
def adapters_off(model: Any) -> Iterator[None]:
    """Makes it the untuned model for a moment. An earlier study's adapter lies in the base layers, and stays on."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(model.disable_adapter())
        for layer, _ in lora_layers(model):
            if isinstance(getattr(layer.forward, "__self__", None), FusedAdapter):  # it never looks at PEFT's switch
                stack.enter_context(compat.forward_replaced(layer, layer.base_layer))
        yield
