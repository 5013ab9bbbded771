"""The frozen 4-bit layers of a model that is not sharded: dequantised once for all trials, or else at each use."""

from typing import Any

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from bitsandbytes.nn import Linear4bit
from torch.nn.functional import linear


class FourBitLayers:
    """Takes over the `forward` of each of the model's 4-bit layers."""

    def __init__(self, model: Any) -> None:
        self.weights = []
        for layer in model.modules():
            if isinstance(layer, Linear4bit):
                weight = _Weight(layer)
                self.weights.append(weight)
                layer.forward = weight.forward
        self.is_unpacked = False

    @property
    def parameters(self) -> int:
        return sum(weight.layer.in_features * weight.layer.out_features for weight in self.weights)

    def unpack(self) -> None:
        """Dequantises all of them, or none if the GPU turns out to be too full."""
        try:
            for weight in self.weights:
                weight.unpacked = dequantize_4bit(weight.packed, weight.layer.weight.quant_state).to(weight.dtype)
            self.is_unpacked = bool(self.weights)
        except torch.OutOfMemoryError:
            self.drop_unpacked()

    def drop_unpacked(self) -> None:
        for weight in self.weights:
            weight.unpacked = None
        self.is_unpacked = False


class _Weight:
    """One layer's weight, as plain tensors and numbers, which is what a compiled operator can take."""

    def __init__(self, layer: Linear4bit) -> None:
        state = layer.weight.quant_state
        self.layer = layer
        self.dtype = layer.compute_dtype
        self.bias = None if layer.bias is None else layer.bias.detach().to(self.dtype)
        self.unpacked: torch.Tensor | None = None
        self.packed = layer.weight.data
        self.kind = state.quant_type
        self.stored_dtype = state.dtype
        self.scales = [state.absmax]
        self.sizes = [layer.out_features, layer.in_features, state.blocksize]
        if state.nested:
            self.scales += [state.offset, state.state2.absmax, state.state2.code]
            self.sizes.append(state.state2.blocksize)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.unpacked is not None:
            return linear(inputs.to(self.dtype), self.unpacked, self.bias).to(inputs.dtype)
        if not torch.compiler.is_compiling():
            return Linear4bit.forward(self.layer, inputs)
        rows = inputs.to(self.dtype)
        output = _product(rows, self.packed, self.scales, self.sizes, self.kind, self.stored_dtype, transposed=True)
        if self.bias is not None:
            output = output + self.bias
        return output.to(inputs.dtype)


@torch.library.custom_op("sweeper::four_bit_product", mutates_args=())
def _product(
    inputs: torch.Tensor,
    packed: torch.Tensor,
    scales: list[torch.Tensor],
    sizes: list[int],
    kind: str,
    stored_dtype: torch.dtype,
    transposed: bool,
) -> torch.Tensor:
    """Multiplies by a 4-bit weight. A compiler that saw inside would keep it dequantised for the backward pass."""
    state = QuantState(scales[0], torch.Size(sizes[:2]), blocksize=sizes[2], quant_type=kind, dtype=stored_dtype)
    if len(scales) > 1:
        state.nested = True
        state.offset = scales[1]
        state.state2 = QuantState(scales[2], code=scales[3], blocksize=sizes[3], dtype=torch.float32)
    weight = dequantize_4bit(packed, state).to(inputs.dtype)
    return inputs @ (weight.t() if transposed else weight)


@_product.register_fake
def _empty_product(inputs: Any, packed: Any, scales: Any, sizes: Any, kind: str, dtype: Any, transposed: bool) -> Any:
    return inputs.new_empty(*inputs.shape[:-1], sizes[0] if transposed else sizes[1])


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, packed, scales, *ctx.constants = inputs
    ctx.save_for_backward(packed, *scales)


def _gradients(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    packed, *scales = context.saved_tensors
    sizes, kind, stored_dtype, transposed = context.constants
    by_inputs = _product(gradient, packed, scales, sizes, kind, stored_dtype, not transposed)
    return by_inputs, None, [None] * len(scales), None, None, None, None


_product.register_autograd(_gradients, setup_context=_keep_weight)
