"""LoRA under `ddp`. The adapters lie in one buffer and their gradients in another.

So a step ends with one all-reduce, one clip and one update, and not with several kernels for each of hundreds of small
matrices. Adapters are so small that nothing is lost by exchanging their gradients only after the backward pass.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Parameter

from sweeper.training.strategies.optimizers import ELEMENTWISE, OPTIMIZERS, make_optimizer, parameter_groups
from sweeper.training.strategies.unsharded import UnshardedEngine

_ALIGNMENT = 256  # Each parameter starts at a multiple of so many values. Fast kernels count on aligned addresses.


def _padded_size(parameter: Parameter) -> int:
    return math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT


def _views(buffer: torch.Tensor, parameters: list[Parameter]) -> Iterator[torch.Tensor]:
    """Yields each parameter's part of a buffer that holds them all."""
    parts = buffer.split(list(map(_padded_size, parameters)))
    for part, parameter in zip(parts, parameters, strict=True):
        yield part[: parameter.numel()].view_as(parameter)


def _with_gradient(values: torch.Tensor, gradient: torch.Tensor) -> Parameter:
    parameter = Parameter(values)
    parameter.grad = gradient
    return parameter


class FlatEngine(UnshardedEngine):
    def prepare(self) -> tuple[Any, Any]:
        train = self.settings.train
        model = self.accelerator.prepare_model(self.model, evaluation_mode=True)  # with autocast, but without DDP
        groups = parameter_groups(model, train.weight_decay)
        self.groups: list[list[Parameter]] = [group["params"] for group in groups]
        self._move_into_buffers(list(itertools.chain(*self.groups)))
        self.is_one_update = train.optimizer in ELEMENTWISE
        if self.is_one_update:
            optimizer = OPTIMIZERS[train.optimizer](self._flattened(groups), lr=train.learning_rate)
        else:
            optimizer = make_optimizer(model, train)
        return model, self.accelerator.prepare_optimizer(optimizer)

    def _move_into_buffers(self, parameters: list[Parameter]) -> None:
        self.values = torch.zeros(sum(map(_padded_size, parameters)), device=self.ranks.device)
        for parameter, values in zip(parameters, _views(self.values, parameters), strict=True):
            parameter.data = values.copy_(parameter.data)
        self.ranks.broadcast(self.values)
        self.gradients = torch.zeros_like(self.values)
        for parameter, gradient in zip(parameters, _views(self.gradients, parameters), strict=True):
            parameter.grad = gradient  # the backward pass adds to it in place

    def _flattened(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the groups with one parameter each, which is their whole stretch of the buffer."""
        sizes = [sum(map(_padded_size, parameters)) for parameters in self.groups]
        stretches = map(_with_gradient, self.values.split(sizes), self.gradients.split(sizes))
        return [group | {"params": [stretch]} for group, stretch in zip(groups, stretches, strict=True)]

    def is_wrapped_as_asked(self) -> bool:
        return True  # `clip_gradients` joins the ranks, whose number `Ranks` has checked

    @property
    def steps_without_a_pass(self) -> bool:
        return self.accelerator.scaler is None  # fp16's scale exists only after a backward pass

    def clip_gradients(self, max_norm: float) -> torch.Tensor:
        if self.ranks.size > 1:
            self.ranks.total(self.gradients).div_(self.ranks.size)
        self.accelerator.unscale_gradients()
        norm = self.gradients.view(-1, _ALIGNMENT).norm(dim=1).norm()  # one long sum would lose digits on the CPU
        self.gradients.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def zero_gradients(self) -> None:
        self.gradients.zero_()

    def optimizer_state(self) -> dict[str, Any]:
        flat = super().optimizer_state()
        if not self.is_one_update:
            return flat
        state: dict[int, Any] = {}
        groups = []
        numbering = itertools.count()
        for index, parameters in enumerate(self.groups):
            numbers = [next(numbering) for _ in parameters]
            groups.append(flat["param_groups"][index] | {"params": numbers})
            state |= dict(zip(numbers, _split_state(flat["state"].get(index, {}), parameters), strict=True))
        return {"state": state, "param_groups": groups}

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        if self.is_one_update:
            flat: dict[str, Any] = {"state": {}, "param_groups": []}
            for index, group in enumerate(state["param_groups"]):
                flat["param_groups"].append(group | {"params": [index]})
                by_parameter = [state["state"].get(number, {}) for number in group["params"]]
                if joined := _joined_state(by_parameter, self.groups[index]):
                    flat["state"][index] = joined
            state = flat
        super().load_optimizer_state(state)


def _split_state(flat: dict[str, torch.Tensor], parameters: list[Parameter]) -> list[dict[str, torch.Tensor]]:
    """Returns each parameter's part of a stretch's optimiser state."""
    parts: list[dict[str, torch.Tensor]] = [{} for _ in parameters]
    for name, tensor in flat.items():
        if tensor.ndim == 0:  # the count of steps
            pieces = [tensor.clone() for _ in parameters]
        else:
            pieces = list(_views(tensor, parameters))
        for part, piece in zip(parts, pieces, strict=True):
            part[name] = piece
    return parts


def _joined_state(parts: list[dict[str, torch.Tensor]], parameters: list[Parameter]) -> dict[str, torch.Tensor]:
    """Undoes `_split_state`. A parameter that has never had a gradient may have no part."""
    flat = {}
    for name, first in next(filter(None, parts), {}).items():
        if first.ndim == 0:
            flat[name] = first
            continue
        flat[name] = first.new_zeros(sum(map(_padded_size, parameters)))
        for part, piece in zip(parts, _views(flat[name], parameters), strict=True):
            if part:
                piece.copy_(part[name])
    return flat
