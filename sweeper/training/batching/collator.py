"""Examples to tensors, padded or packed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from sweeper.data.tokens.token_files import IGNORED, Tokens
from sweeper.training.batching.packing import Row, pack
from sweeper.training.kernels.attention import Blocks


@dataclass(frozen=True)
class Logits:
    """What is known of how a model makes its logits: see `speed/logits.py`."""

    narrows: bool = True  # its output layer can be given the targets' positions alone
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None  # what it does after that layer, if we can too
    chunk: int = 0  # the most targets whose logits are held at once


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    positions: torch.Tensor  # flat indices of the hidden states that predict a target
    targets: torch.Tensor
    owners: torch.Tensor  # for each target, which example it belongs to
    examples: int
    raw_tokens: int  # with padding
    blocks: Blocks | None  # where the examples of a packed row lie
    logits: Logits


@dataclass
class Collator:
    pad_id: int
    device: torch.device
    decoder_start_id: int | None = None  # set for an encoder-decoder
    packing: bool | Literal["auto"] = False  # `auto` packs only the batches that gain from it
    sharing: bool = True  # of beginnings, which only sdpa's packed rows can do
    attention: str = "sdpa"
    hidden_size: int = 0
    rotary_border: int | None = None
    logits: Logits = Logits()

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
            inputs = self.padded(sources) | {"decoder_input_ids": self.stack(decoder, self.pad_id)}
            following = _pad([label[row.prompt_length :] for row, label in zip(rows, labels, strict=True)], IGNORED)
            raw = inputs["input_ids"].numel() + following.size
        else:
            # The last token predicts nothing, but it counts where the length picks the rotary scaling.
            sequences = [row.ids if self.rotary_border else row.ids[:-1] for row in rows]
            following = _pad([label[1:] for label in labels], IGNORED, max(map(len, sequences)))
            if (packed := self._packed(sequences)) is None:
                inputs, raw = self.padded(sequences), len(rows) * max(lengths)
                if (
                    self.attention == "sdpa"
                ):  # no target sees the padding after it, and the fastest kernel takes no mask
                    del inputs["attention_mask"]
            else:  # examples stay apart only with their own positions, no attention mask and no cache
                inputs, raw = {"input_ids": self.tensor(packed.ids[None])}, sum(lengths)
                inputs["position_ids"] = self.tensor(packed.positions[None])
                if self.attention == "sdpa":
                    blocks = Blocks(self.tensor(packed.sources), self.tensor(packed.places))
        places = np.flatnonzero(following != IGNORED) if examples else np.zeros(1, int)
        positions = places if packed is None else packed.sources.ravel()[places]
        tensors = map(self.tensor, (positions, following.ravel()[places], places // following.shape[1]))
        return Batch(inputs | {"use_cache": False}, *tensors, len(examples), raw, blocks, self.logits)  # type: ignore[call-arg]

    def _packed(self, sequences: list[np.ndarray]) -> Row | None:
        if not self.packing or len(sequences) == 1:
            return None
        row = pack(sequences, share=self.sharing and self.attention == "sdpa")
        assert len(sequences[0]) == row.sources.shape[1], "the longest example must come first"
        if self.packing != "auto":
            return row
        total, padded = len(row.ids), row.sources.size
        if self.attention != "eager":
            return row if total < 0.95 * padded else None
        # Eager attention pays for the whole row: as much as for the other layers once it is 4x the model's width.
        rest = 4 * self.hidden_size
        return row if total * (rest + total) < padded * (rest + len(sequences[0])) else None

    def padded(self, sequences: list[np.ndarray]) -> dict[str, Any]:
        # The mask comes from the lengths, never from the pad token, which may also be EOS.
        mask = self.stack([np.ones(len(sequence)) for sequence in sequences], 0)
        return {"input_ids": self.stack(sequences, self.pad_id), "attention_mask": mask}

    def prompts(self, prompts: Sequence[np.ndarray]) -> dict[str, Any]:
        """Inputs for `generate`: a causal model's are padded on the left."""
        prompts = [ids if len(ids) else np.full(1, self.pad_id) for ids in prompts] or [np.full(1, self.pad_id)]
        if self.decoder_start_id is not None:
            return self.padded(prompts)
        return {name: tensor.flip(1) for name, tensor in self.padded([ids[::-1] for ids in prompts]).items()}

    def stack(self, sequences: list[np.ndarray], fill: int) -> torch.Tensor:
        return self.tensor(_pad(sequences, fill))

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self.device)


def _pad(sequences: list[np.ndarray], fill: int, width: int = 0) -> np.ndarray:
    padded = np.full((len(sequences), max(width, *map(len, sequences))), fill, np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded
