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
    """What models do to their logits last."""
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
    head, seen = model.get_output_embeddings(), []
    if head is None:
        return Logits(narrows=False)

    def with_ramp(module: Any, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
        seen.append(torch.linspace(-80, 80, output.shape[-1]).to(output).expand_as(output))
        return seen[-1].clone()

    example = Tokens(np.full(7, collator.pad_id), np.arange(7) >= 3, 3)
    with head.register_forward_hook(with_ramp):
        found = wrapped(**replace(collator, packing=False)([example, example]).inputs).logits
    if [ramp.shape[:-1] for ramp in seen] != [found.shape[:-1]]:  # ChatGLM's has the positions before the examples
        return Logits(narrows=False)
    # ZeRO-3 gathers each layer inside a wrapped one whenever it runs, and the ranks' numbers of chunks differ.
    if seen[0].shape == found.shape and not (partitioned and any(head.children())):
        for finish in _endings(model.config.get_text_config()):
            if torch.allclose(finish(seen[0]).to(found), found, rtol=0.01):
                return Logits(finish=finish, chunk=ladder.logit_rows(found.shape[-1], found.is_cuda))
    return Logits()
