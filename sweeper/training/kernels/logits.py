"""Finds out how a model makes its logits, so that the loss can be computed a few targets at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sweeper.data.tokens.token_files import Tokens
from sweeper.sizing import ladder
from sweeper.training.batching.collator import Collator, Logits


def _endings(config: Any) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Yields what this model may do to its logits last."""
    if cap := getattr(config, "final_logit_softcapping", None):
        yield lambda logits: torch.tanh(logits / cap) * cap
    if divisor := getattr(config, "logits_scaling", None):
        yield lambda logits: logits / divisor
    if factor := getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None):
        yield lambda logits: logits * factor
    yield lambda logits: logits


@torch.no_grad()
def probe(wrapped: Any, model: Any, collator: Collator, partitioned: bool = False) -> Logits:
    """Runs the model once, with a ramp in place of its output layer's result, and looks what becomes of it."""
    output_layer = model.get_output_embeddings()
    if output_layer is None:
        return Logits(narrows=False)
    ramps, logits = _run_with_ramp(wrapped, output_layer, collator)
    if len(ramps) != 1 or ramps[0].shape[:-1] != logits.shape[:-1]:  # ChatGLM's has the positions before the examples
        return Logits(narrows=False)
    if ramps[0].shape != logits.shape:
        return Logits()
    # ZeRO-3 gathers each layer inside a wrapped one whenever it runs, and the ranks' numbers of chunks differ.
    if partitioned and any(output_layer.children()):
        return Logits()
    for finish in _endings(model.config.get_text_config()):
        if torch.allclose(finish(ramps[0]).to(logits), logits, rtol=0.01):
            return Logits(finish=finish, chunk=ladder.logit_rows(logits.shape[-1], logits.is_cuda))
    return Logits()


def _run_with_ramp(wrapped: Any, output_layer: Any, collator: Collator) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Returns the ramp that stood in for each call of the output layer, and the model's logits."""
    ramps = []

    def with_ramp(module: Any, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
        ramps.append(torch.linspace(-80, 80, output.shape[-1]).to(output).expand_as(output))
        return ramps[-1].clone()

    example = Tokens(np.full(7, collator.pad_id), np.arange(7) >= 3, 3)
    batch = replace(collator, packing=False)([example, example])
    with output_layer.register_forward_hook(with_ramp):
        logits = wrapped(**batch.inputs).logits
    return ramps, logits
