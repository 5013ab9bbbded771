"""Supervised fine-tuning: the negative log-likelihood of each target token."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from sweeper.data.tokens.token_files import IGNORED, Split
from sweeper.protocol.examples import Examples
from sweeper.training import compat
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.kernels import cpu
from sweeper.training.kernels.attention import attending_by
from sweeper.training.objectives import Loss


class _CrossEntropy(torch.autograd.Function):
    """Overwrites the logits, in the end with their gradient. PyTorch's own makes three more tensors of their size."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        is_counted = targets != IGNORED
        targets = targets.clamp(min=0)[:, None]
        shifted = logits.detach().sub_(logits.amax(1, keepdim=True))
        target_logits = shifted.gather(1, targets)
        odds = shifted.exp_()
        totals = odds.sum(1, keepdim=True)
        context.save_for_backward(odds, totals, is_counted, targets)
        return torch.where(is_counted, (totals.log() - target_logits)[:, 0], 0)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        odds, totals, is_counted, targets = context.saved_tensors
        weights = (gradient * is_counted)[:, None]
        return odds.mul_(weights / totals).scatter_add_(1, targets, -weights), None


class Sft(Loss):
    def batch(self, collator: Collator, split: Split, rows: np.ndarray, training: bool) -> Batch:
        return collator([split[row] for row in rows])

    def outputs(self, wrapped: Any, model: Any, batch: Batch) -> torch.Tensor:
        return summed(wrapped, model, batch, self.width)

    def share(self, outputs: torch.Tensor, split: Split, rows: np.ndarray, step: np.ndarray) -> torch.Tensor:
        return outputs.sum() / int(split.targets[step].sum())

    def scored(self, outputs: np.ndarray, split: Split) -> Examples:
        return Examples(outputs[:, 0].tolist())


LOSS = Sft


def summed(wrapped: Any, model: Any, batch: Batch, width: int) -> torch.Tensor:
    """Returns the targets' losses, added up by their owners, in a row of that `width` for each example."""
    target_losses = losses(wrapped, model.get_output_embeddings(), batch).double()
    sums = target_losses.new_zeros(max(batch.examples, 1) * width).index_add(0, batch.owners, target_losses)
    return sums.view(-1, width)[: batch.examples]


def losses(model: Any, head: Any, batch: Batch) -> torch.Tensor:
    """Returns the negative log-likelihood of each target, at the batch's temperature.

    The output layer sees only the positions that have a target. Narrowing its input, instead of calling it
    ourselves, keeps whatever the model does to its logits afterwards, such as soft-capping.
    """
    narrowed = False
    in_chunks: list[torch.Tensor] = []

    def narrow(module: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal narrowed
        narrowed = True
        return (args[0].flatten(0, 1).index_select(0, batch.positions.to(args[0].device))[None], *args[1:])

    is_large = batch.logits.finish is not None and len(batch.targets) > batch.logits.chunk
    cpu.keep_large_blocks(not is_large)
    with contextlib.ExitStack() as stack:
        if head is not None and batch.logits.narrows:
            stack.enter_context(head.register_forward_pre_hook(narrow))
        if is_large:
            chunked = functools.partial(_chunked, head.forward, batch, in_chunks)
            stack.enter_context(compat.forward_replaced(head, chunked))
        stack.enter_context(attending_by(batch.blocks))
        logits = model(**batch.inputs).logits.flatten(0, 1).to(batch.targets.device)
    if in_chunks:  # DDP, FSDP and ZeRO begin their backward pass at the model's output, so it must be a part of it
        return in_chunks[0].to(logits.device) + 0 * logits.sum()
    if not narrowed:
        logits = logits.index_select(0, batch.positions)
    return _cross_entropy(logits, batch.targets, batch.temperature)


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor, temperature: float) -> torch.Tensor:
    logits = logits.float()
    if temperature != 1:
        logits = logits / temperature
    return _CrossEntropy.apply(logits, targets)


def _chunked(output_layer: Any, batch: Batch, results: list[torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    """Stands in for the output layer, and adds the losses to `results`. Backward makes each chunk's logits anew."""
    finish = batch.logits.finish
    size = batch.logits.chunk
    assert finish is not None

    def chunk_losses(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = finish(output_layer(states))[0]
        return _cross_entropy(logits, targets.to(logits.device), batch.temperature)

    chunks = zip(hidden.split(size, dim=1), batch.targets.split(size), strict=True)
    results.append(torch.cat([checkpoint(chunk_losses, *chunk, use_reentrant=False) for chunk in chunks]))
    return (0 * results[0]).to(hidden.dtype)[None, :, None]
