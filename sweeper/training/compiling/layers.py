"""One compiled function for all of a model's layers, and all of a worker's trials.

Training itself never compiles. It runs the code that there is, and the plain layer where none fits its inputs. Code is
compiled only in a proof, which also compares its results. So nothing unproved ever reaches the weights.
"""

import contextlib
import dataclasses
import functools
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from sweeper.training import compat, failures
from sweeper.training.compiling import proof
from sweeper.training.kernels.layers import lora_layers
from sweeper.training.modeling.adapters import trainable
from sweeper.training.strategies.engine import Engine

MISSES_TO_COMPILE = 3  # micro-batches in a row. An epoch's odd last example is not worth code of its own
MOST_PROOFS = 8  # for a worker. After that, inputs of a new kind take the plain layers


def _plain_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _run_layer(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Returns the layer's output, and whether compiled code made it."""
    return _plain_forward(layer, *args, **kwargs), torch.compiler.is_compiling()


class CompiledLayers:
    def __init__(self, base: Any) -> None:
        self.layers = [module for module in base.modules() if isinstance(module, GradientCheckpointingLayer)]
        self.is_on = False
        self.refusal: str | None = None  # why it was turned off for good
        self.proofs = 0
        self.has_run = False  # whether compiled code has run, since whoever asks last cleared this
        self.has_missed = False  # whether a layer of the present pass has met inputs that no code fits
        self.misses_in_a_row = 0

    def turn_on(self) -> None:
        if not self.layers:
            self.refuse("this model's layers are not of transformers' usual kind.")
        self.is_on = self.refusal is None

    def refuse(self, reason: str) -> None:
        print(f"Training goes on without compiled layers: {reason}", flush=True)
        self.refusal = reason
        self.is_on = False

    @property
    def wants_proof(self) -> bool:
        if not self.is_on or self.proofs >= MOST_PROOFS:
            return False
        return self.proofs == 0 or self.misses_in_a_row >= MISSES_TO_COMPILE

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds a forward and a backward pass, which then use the code that is proved."""
        if not self.is_on:
            yield
            return
        self.has_missed = False
        with torch.compiler.set_stance("eager_on_recompile"), self._in_place(self._forward):
            yield
        self.misses_in_a_row = self.misses_in_a_row + 1 if self.has_missed else 0

    def prove(self, engine: Engine, loss: Callable[[], torch.Tensor]) -> None:
        """Compiles what `loss` needs, and turns all compiled code off unless it gives the plain results."""
        print("Compiling the layers.", flush=True)
        self.proofs += 1
        had_run = self.has_run
        try:
            fault = self._fault(engine, loss)
        except Exception as error:  # the plain layers need none of this, and will meet any fault of their own again
            traceback.print_exc()
            fault = f"they could not be compiled ({failures.summary_of(error).splitlines()[0]})."
        self.has_run = had_run
        self.misses_in_a_row = 0
        if fault:
            self.refuse(fault)

    def _fault(self, engine: Engine, loss: Callable[[], torch.Tensor]) -> str | None:
        """Compares the whole model's loss and gradients, and then each layer's gradients, which show finer faults."""
        began = time.monotonic()
        parameters = trainable(engine.model)
        calls: dict[Any, proof.LayerCall] = {}

        def noting_forward(layer: Any, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            calls.setdefault(layer, proof.LayerCall(layer, hidden.detach(), args, kwargs))
            return _plain_forward(layer, hidden, *args, **kwargs)

        with proof.adapters_stirred(engine.model):
            with self._in_place(noting_forward):
                plain = proof.results_of(loss, parameters)
            if not plain.is_finite:  # the trial is diverging, so this batch can prove nothing
                return None
            _mark_ranks(engine.model)
            self.has_missed = False
            with compat.compiler_settings(), self._in_place(self._compiling_forward):
                compiled = proof.results_of(loss, parameters)
                if self.has_missed or not calls:
                    return "torch's compiler is turned off, or has given up."
                layer_error = max(self._layer_error(call, engine) for call in calls.values())
        errors = proof.Errors(compiled.loss_error(plain), compiled.gradient_error(plain), layer_error)
        print(f"The layers were compiled and compared in {time.monotonic() - began:.0f} s: {errors}", flush=True)
        if not errors.are_within(proof.TOLERANCES[engine.settings.model.dtype]):
            return "their loss or gradients differ from those of the plain layers."
        return None

    def _layer_error(self, call: proof.LayerCall, engine: Engine) -> float:
        autocast = engine.accelerator.autocast
        return call.results(self._compiling_forward, autocast).gradient_error(call.results(_plain_forward, autocast))

    @contextlib.contextmanager
    def _in_place(self, forward: Callable[..., Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                replacement = functools.partial(forward, layer)
                if layer.gradient_checkpointing:  # around the compiled code, which then serves both kinds of layer
                    replacement = functools.partial(checkpoint, replacement, use_reentrant=False)
                    layer.gradient_checkpointing = False
                    stack.callback(setattr, layer, "gradient_checkpointing", True)
                stack.enter_context(compat.forward_replaced(layer, replacement))
            yield

    @functools.cached_property
    def _compiled(self) -> Callable[..., tuple[Any, bool]]:
        # With torch's own random numbers, dropout drops what it does in the plain layers.
        return torch.compile(_run_layer, fullgraph=True, options={"fallback_random": True})

    def _forward(self, layer: Any, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        output, was_compiled = self._compiled(layer, (_with_gradient(hidden), *args), kwargs)
        self.has_run |= was_compiled
        self.has_missed |= not was_compiled
        return output

    def _compiling_forward(self, layer: Any, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        hidden = _with_gradient(hidden)
        _mark_lengths([hidden, args, kwargs])
        return self._forward(layer, hidden, *args, **kwargs)


def _with_gradient(hidden: torch.Tensor) -> torch.Tensor:
    """Makes the first layer's input like the others'. It would need code of its own without a gradient."""
    return hidden if hidden.requires_grad else hidden.detach().requires_grad_()


def _mark_ranks(model: Any) -> None:
    """Has the code compiled for adapters of any rank."""
    for layer, name in lora_layers(model):
        compat.mark_dynamic(layer.lora_A[name].weight, [0])
        compat.mark_dynamic(layer.lora_B[name].weight, [1])


def _mark_lengths(inputs: Any) -> None:
    """Has the code compiled for any number of examples and tokens, in whichever of a layer's inputs they show."""
    if isinstance(inputs, torch.Tensor):
        has_features = inputs.is_floating_point() and inputs.ndim == 3
        compat.mark_dynamic(inputs, range(2 if has_features else inputs.ndim))
    elif isinstance(inputs, list | tuple):
        for part in inputs:
            _mark_lengths(part)
    elif isinstance(inputs, dict):
        _mark_lengths(list(inputs.values()))
    elif dataclasses.is_dataclass(inputs):
        _mark_lengths(vars(inputs))
