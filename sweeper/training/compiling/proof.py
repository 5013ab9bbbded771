"""Compares two ways to compute a loss and its gradients. It leaves the weights and the random state as they were."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sweeper.training.kernels.layers import lora_layers
from sweeper.training.modeling.adapters import trainable

_LOSS_SCALE = 256  # or fp16's gradients would round to nothing
_STIR = 0.01  # the spread of what is added to an adapter: about what a trial learns
_OUTLIER = 4  # One parameter's gradient may be off by so many times the tolerance.


@dataclass(frozen=True)
class Errors:
    """Relative errors."""

    loss: float
    gradients: float  # on average over the parameters
    layer_gradients: float  # of one layer on the same inputs, where no other layer's rounding adds to them

    def are_within(self, most: "Errors") -> bool:
        return (
            self.loss <= most.loss and self.gradients <= most.gradients and self.layer_gradients <= most.layer_gradients
        )


# What rounding explains: compiled code rounds less often than plain code.
TOLERANCES = {
    "fp32": Errors(loss=1e-4, gradients=1e-3, layer_gradients=1e-4),
    "fp16": Errors(loss=0.01, gradients=0.05, layer_gradients=0.005),
    "bf16": Errors(loss=0.04, gradients=0.25, layer_gradients=0.03),
}


@dataclass(frozen=True)
class Results:
    loss: float
    gradients: tuple[torch.Tensor, ...]

    @property
    def is_finite(self) -> bool:
        return bool(_norms(self.gradients).add(self.loss).isfinite().all())

    def loss_error(self, expected: "Results") -> float:
        return abs(self.loss - expected.loss) / max(abs(expected.loss), 1.0)

    def gradient_error(self, expected: "Results") -> float:
        """Returns the gradients' mean relative error, or more if one of them is far worse than the rest."""
        distances = _norms(ours - right for ours, right in zip(self.gradients, expected.gradients, strict=True))
        norms = _norms(expected.gradients)
        errors = distances / (norms + 0.1 * norms.median() + 1e-30)  # a gradient near zero is all rounding
        return float(torch.maximum(errors.mean(), errors.max() / _OUTLIER).nan_to_num(math.inf))


def _norms(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.stack([tensor.float().norm() for tensor in tensors])


def results_of(loss: Callable[[], torch.Tensor], inputs: list[torch.Tensor]) -> Results:
    """Computes the loss and its gradients by the `inputs`, with the same random numbers each time."""
    device = inputs[0].device
    with torch.random.fork_rng([] if device.type == "cpu" else [device]):
        torch.manual_seed(0)
        value = loss()
        gradients = torch.autograd.grad(value * _LOSS_SCALE, inputs, materialize_grads=True)
    return Results(value.item(), gradients)


@dataclass(frozen=True)
class LayerCall:
    """One layer, with the inputs that it had in a pass through the whole model."""

    layer: Any
    hidden: torch.Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def results(self, forward: Callable[..., Any], autocast: Callable[[], Any]) -> Results:
        """Runs `forward` on them, with a random weighting of its output for a loss."""
        hidden = self.hidden.detach().requires_grad_()

        def loss() -> torch.Tensor:
            with autocast():
                output = forward(self.layer, hidden, *self.args, **self.kwargs)
            if isinstance(output, tuple):
                output = output[0]
            return (output * torch.randn(output.shape, device=output.device)).sum() / output.numel() ** 0.5

        return results_of(loss, [hidden, *trainable(self.layer)])


@contextlib.contextmanager
def adapters_stirred(model: Any) -> Iterator[None]:
    """Adds noise to the adapters for a moment. Fresh ones are zero on one side, which would hide any fault in them."""
    weights = [layer.lora_B[name].weight.detach() for layer, name in lora_layers(model)]
    originals = [weight.clone() for weight in weights]
    random = torch.Generator().manual_seed(0)
    try:
        for weight in weights:
            weight += _STIR / weight.shape[1] ** 0.5 * torch.randn(weight.shape, generator=random).to(weight)
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)
