"""Supervised fine-tuning: the negative log-likelihood of each target token."""

import contextlib
from typing import Any

import numpy as np
import torch

from sweeper.data.tokens import IGNORED, Split
from sweeper.training.batching.collator import Batch
from sweeper.training.speed.attention import by_example


class _CrossEntropy(torch.autograd.Function):
    """Overwrites the logits, in the end with their gradient. PyTorch's own makes three more tensors of their size."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        counts, targets = targets != IGNORED, targets.clamp(min=0)[:, None]
        shifted = logits.detach().sub_(logits.amax(1, keepdim=True))
        chosen, odds = shifted.gather(1, targets), shifted.exp_()
        totals = odds.sum(1, keepdim=True)
        context.save_for_backward(odds, totals, counts, targets)
        return torch.where(counts, (totals.log() - chosen)[:, 0], 0)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        odds, totals, counts, targets = context.saved_tensors
        weights = (gradient * counts)[:, None]
        return odds.mul_(weights / totals).scatter_add_(1, targets, -weights), None


def count(split: Split, rows: np.ndarray | slice) -> int:
    return int(split.targets[rows].sum())


def losses(model: Any, head: torch.nn.Module | None, batch: Batch) -> torch.Tensor:
    """The negative log-likelihood of each target.

    The output layer sees only the positions that have a target. Narrowing its input, instead of calling it
    ourselves, keeps whatever the model does to its logits afterwards, such as soft-capping.
    """
    narrowed = False

    def narrow(module: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal narrowed
        narrowed = True
        return (args[0].flatten(0, 1)[batch.positions.to(args[0].device)][None], *args[1:])

    hook = head.register_forward_pre_hook(narrow) if head is not None else None
    try:
        with by_example(batch.blocks) if batch.blocks else contextlib.nullcontext():
            logits = model(**batch.inputs).logits.flatten(0, 1)
    finally:
        if hook is not None:
            hook.remove()
    logits = logits if narrowed else logits[batch.positions]
    return _CrossEntropy.apply(logits.float(), batch.targets)
