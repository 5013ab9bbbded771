"""Examples to tensors, and tensors to each example's summed loss. Training and evaluation share both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from sweeper.data.tokens import IGNORED, Tokens


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    positions: torch.Tensor  # flat indices of the hidden states that predict a target
    targets: torch.Tensor
    owners: torch.Tensor  # for each target, which example it belongs to
    examples: int
    raw_tokens: int  # with padding


@dataclass
class Collator:
    pad_id: int
    device: torch.device
    decoder_start_id: int | None = None  # set for an encoder-decoder
    packing: bool = False
    hidden_size: int | None = None  # given, only the batches that gain from it are packed

    def __call__(self, examples: Sequence[Tokens]) -> Batch:
        """With no examples, a filler that carries no loss: the rank must still join its peers' collectives."""
        rows = examples or [Tokens(np.full(2, self.pad_id), np.zeros(2, bool), 1)]
        labels = [np.where(row.mask, row.ids, IGNORED) for row in rows]
        inputs: dict[str, Any] = {}
        packed = self.packing and self._packing_pays([len(row.ids) for row in rows])
        if self.decoder_start_id is not None:
            sources = [row.ids[: row.prompt_length] for row in rows]
            decoder = [np.append(self.decoder_start_id, row.ids[row.prompt_length : -1]) for row in rows]
            inputs = self._padded(sources) | {"decoder_input_ids": self._stack(decoder, self.pad_id)}
            following = [label[row.prompt_length :] for row, label in zip(rows, labels, strict=True)]
        else:
            following = [np.append(label[1:], IGNORED) for label in labels]
            inputs = self._packed(rows) if packed else self._padded([row.ids for row in rows])
        owners = [np.full(len(label), index) for index, label in enumerate(following)]
        flat, owner = (
            np.concatenate(parts) if packed else _pad(parts, IGNORED).ravel() for parts in (following, owners)
        )
        positions = np.flatnonzero(flat != IGNORED) if examples else np.zeros(1, int)
        raw = sum(inputs[name].numel() for name in ("input_ids", "decoder_input_ids") if name in inputs)
        tensors = (self._tensor(array) for array in (positions, flat[positions], owner[positions]))
        return Batch(inputs | {"use_cache": False}, *tensors, len(examples), raw)  # type: ignore[call-arg]

    def _packing_pays(self, lengths: list[int]) -> bool:
        """All but flash attention pay for attention across the whole row: as much as for the rest at 4x the width."""
        if self.hidden_size is None:
            return True
        total, longest, rest = sum(lengths), max(lengths), 4 * self.hidden_size
        return total * (rest + total) < len(lengths) * longest * (rest + longest)

    def _padded(self, sequences: list[np.ndarray]) -> dict[str, Any]:
        # The mask comes from the lengths, never from the pad token, which may also be EOS.
        mask = self._stack([np.ones(len(sequence)) for sequence in sequences], 0)
        return {"input_ids": self._stack(sequences, self.pad_id), "attention_mask": mask}

    def _packed(self, rows: Sequence[Tokens]) -> dict[str, Any]:
        # Examples stay apart only with restarting positions, no attention mask and no cache.
        return {
            "input_ids": self._tensor(np.concatenate([row.ids for row in rows]))[None],
            "position_ids": self._tensor(np.concatenate([np.arange(len(row.ids)) for row in rows]))[None],
        }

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
        logits = model(**batch.inputs).logits.flatten(0, 1)
    finally:
        if hook is not None:
            hook.remove()
    logits = logits if narrowed else logits[batch.positions]
    return cross_entropy(logits.float(), batch.targets, ignore_index=IGNORED, reduction="none")


def keeps_packed_examples_apart(model: Any, head: Any, collator: Collator, vocabulary: int) -> bool:
    """Tries it: some architectures ignore `position_ids`, and then examples attend to each other."""
    random = np.random.RandomState(0)
    first, other, second = (Tokens(random.randint(vocabulary, size=8), np.ones(8, bool), 0) for _ in range(3))
    packed = Collator(collator.pad_id, collator.device, packing=True)
    try:
        with torch.no_grad():
            after_first, after_other = (
                token_losses(model, head, packed([lead, second]))[7:] for lead in (first, other)
            )
            alone = token_losses(model, head, collator([second]))
    except TypeError as error:
        if "position_ids" not in str(error):
            raise
        return False
    # The same shapes round alike, so any difference between the first two is a leak, even in 16 bits.
    return torch.allclose(after_first, after_other, rtol=0, atol=1e-5) and torch.allclose(
        after_first, alone, rtol=0.05, atol=0.05
    )
