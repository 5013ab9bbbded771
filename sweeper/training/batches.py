"""Examples to tensors, and tensors to each example's summed loss. Training and evaluation share both."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from sweeper.data.tokens import IGNORED, Tokens
from sweeper.training.attention import Blocks, by_example
from sweeper.training.packing import Row, pack


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    positions: torch.Tensor  # flat indices of the hidden states that predict a target
    targets: torch.Tensor
    owners: torch.Tensor  # for each target, which example it belongs to
    examples: int
    raw_tokens: int  # with padding
    blocks: Blocks | None  # where the examples of a packed row lie


@dataclass
class Collator:
    pad_id: int
    device: torch.device
    decoder_start_id: int | None = None  # set for an encoder-decoder
    packing: bool = False
    sharing: bool = True  # of beginnings, which only sdpa's packed rows can do
    attention: str = "sdpa"
    hidden_size: int | None = None  # given, only the batches that gain from it are packed

    def __call__(self, examples: Sequence[Tokens]) -> Batch:
        """The longest example comes first.

        With no examples, a filler that carries no loss: the rank must still join its peers' collectives.
        """
        rows = examples or [Tokens(np.full(2, self.pad_id), np.zeros(2, bool), 1)]
        labels = [np.where(row.mask, row.ids, IGNORED) for row in rows]
        packed, blocks, lengths = None, None, [len(row.ids) for row in rows]
        if self.decoder_start_id is not None:
            sources = [row.ids[: row.prompt_length] for row in rows]
            decoder = [np.append(self.decoder_start_id, row.ids[row.prompt_length : -1]) for row in rows]
            inputs = self._padded(sources) | {"decoder_input_ids": self._stack(decoder, self.pad_id)}
            following = _pad([label[row.prompt_length :] for row, label in zip(rows, labels, strict=True)], IGNORED)
            raw = inputs["input_ids"].numel() + following.size
        else:
            sequences = [row.ids[:-1] for row in rows]  # the last token predicts nothing
            following = _pad([label[1:] for label in labels], IGNORED)
            if (packed := self._packed(sequences)) is None:
                inputs, raw = self._padded(sequences), len(rows) * max(lengths)
            else:  # examples stay apart only with their own positions, no attention mask and no cache
                inputs, raw = {"input_ids": self._tensor(packed.ids[None])}, sum(lengths)
                inputs["position_ids"] = self._tensor(packed.positions[None])
                if self.attention == "sdpa":
                    blocks = Blocks(self._tensor(packed.sources), self._tensor(packed.places))
        places = np.flatnonzero(following != IGNORED) if examples else np.zeros(1, int)
        positions = places if packed is None else packed.sources.ravel()[places]
        tensors = map(self._tensor, (positions, following.ravel()[places], places // following.shape[1]))
        return Batch(inputs | {"use_cache": False}, *tensors, len(examples), raw, blocks)  # type: ignore[call-arg]

    def _packed(self, sequences: list[np.ndarray]) -> Row | None:
        if not self.packing or len(sequences) == 1:
            return None
        row = pack(sequences, share=self.sharing and self.attention == "sdpa")
        assert len(sequences[0]) == row.sources.shape[1], "the longest example must come first"
        if self.hidden_size is None:
            return row
        total, padded = len(row.ids), row.sources.size
        if self.attention != "eager":
            return row if total < 0.95 * padded else None
        # Eager attention pays for the whole row: as much as for the other layers once it is 4x the model's width.
        rest = 4 * self.hidden_size
        return row if total * (rest + total) < padded * (rest + len(sequences[0])) else None

    def _padded(self, sequences: list[np.ndarray]) -> dict[str, Any]:
        # The mask comes from the lengths, never from the pad token, which may also be EOS.
        mask = self._stack([np.ones(len(sequence)) for sequence in sequences], 0)
        return {"input_ids": self._stack(sequences, self.pad_id), "attention_mask": mask}

    def prompts(self, examples: Sequence[Tokens]) -> dict[str, Any]:
        """Inputs for `generate`: a causal model's are padded on the left."""
        prompts = [row.ids[: row.prompt_length] for row in examples]
        prompts = [ids if len(ids) else np.full(1, self.pad_id) for ids in prompts] or [np.full(1, self.pad_id)]
        if self.decoder_start_id is not None:
            return self._padded(prompts)
        return {name: tensor.flip(1) for name, tensor in self._padded([ids[::-1] for ids in prompts]).items()}

    def _stack(self, sequences: list[np.ndarray], fill: int) -> torch.Tensor:
        return self._tensor(_pad(sequences, fill))

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self.device)


def _pad(sequences: list[np.ndarray], fill: int) -> np.ndarray:
    padded = np.full((len(sequences), max(map(len, sequences))), fill, np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded


class _CrossEntropy(torch.autograd.Function):
    """PyTorch's own makes two more tensors as large as the logits in its backward pass. This one makes none."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        log_chances, counts, targets = logits.log_softmax(1), targets != IGNORED, targets.clamp(min=0)[:, None]
        context.save_for_backward(log_chances, counts, targets)
        return torch.where(counts, -log_chances.gather(1, targets)[:, 0], 0)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        log_chances, counts, targets = context.saved_tensors
        weights = (gradient * counts)[:, None]
        return log_chances.exp_().mul_(weights).scatter_add_(1, targets, -weights), None


def token_losses(model: Any, head: torch.nn.Module | None, batch: Batch) -> torch.Tensor:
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


def keeps_packed_examples_apart(model: Any, head: Any, collator: Collator, vocabulary: int) -> bool:
    """Tries it: some architectures ignore `position_ids`, and then examples attend to each other."""
    random = np.random.RandomState(0)
    start = random.randint(vocabulary, size=2)
    first, other, second = (
        Tokens(np.append(start, random.randint(vocabulary // 3, size=size) * 3 + kind), np.ones(2 + size, bool), 0)
        for kind, size in enumerate((6, 6, 4))  # all three begin alike, and part at the same token
    )
    packed = replace(collator, packing=True, hidden_size=None)
    batch, beside_other, moved = (packed([lead, second]) for lead in (first, other, first))
    moved.inputs["position_ids"][0, -1] += 3
    try:
        with torch.no_grad():
            found, found_beside_other = (token_losses(model, head, each)[7:] for each in (batch, beside_other))
            alone = token_losses(model, head, collator([second]))
            heeds_positions = batch.blocks is None or not found.equal(token_losses(model, head, moved)[7:])
    except (TypeError, AttributeError):  # it takes no `position_ids`, or has an attention of its own
        return False
    # The same shapes round alike, so any difference between the first two is a leak, even in 16 bits.
    leaks = not torch.allclose(found, found_beside_other, rtol=0, atol=1e-5)
    return heeds_positions and not leaks and torch.allclose(found, alone, rtol=0.05, atol=0.05)
