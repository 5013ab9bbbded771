"""Examples to tensors, padded or packed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from sweeper.data.tokens.token_files import IGNORED, Tokens
from sweeper.training.batching.packing import Row, pack
from sweeper.training.batching.transfer import to_device
from sweeper.training.kernels.blocks import Blocks
from sweeper.training.kernels.varlen import Borders


@dataclass(frozen=True)
class Logits:
    """What is known of how a model makes its logits: see `kernels/logits.py`."""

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
    temperature: float = 1.0  # the logits are divided by it


@dataclass(frozen=True)
class _Layout:
    """How a batch's examples lie in the model's input."""

    inputs: dict[str, Any]
    next_tokens: np.ndarray  # for each example and position, the target that is predicted there, or `IGNORED`
    raw_tokens: int
    packed: Row | None = None
    blocks: Blocks | None = None


@dataclass
class Collator:
    pad_id: int
    device: torch.device
    decoder_start_id: int | None = None  # set for an encoder-decoder
    packing: bool | Literal["auto"] = False  # `auto` packs only the batches that gain from it
    sharing: bool = True  # of beginnings, which only sdpa's packed rows can do
    varlen: bool = False  # whether those go through the variable-length kernel. Then every batch gains from packing
    attention: str = "sdpa"
    hidden_size: int = 0
    rotary_border: int | None = None
    logits: Logits = Logits()

    def __call__(self, examples: Sequence[Tokens]) -> Batch:
        """Returns the batch of these examples, of which the longest must come first.

        With no examples it is a filler that carries no loss: the rank must still join its peers' collectives.
        """
        rows = examples or [Tokens(np.full(2, self.pad_id), np.zeros(2, bool), 1)]
        if self.decoder_start_id is None:
            layout = self._for_decoder(rows)
        else:
            layout = self._for_encoder_decoder(rows, self.decoder_start_id)
        places = np.flatnonzero(layout.next_tokens != IGNORED) if examples else np.zeros(1, int)
        positions = places if layout.packed is None else layout.packed.sources.ravel()[places]
        return Batch(
            inputs=layout.inputs | {"use_cache": False},
            positions=self.tensor(positions),
            targets=self.tensor(layout.next_tokens.ravel()[places]),
            owners=self.tensor(places // layout.next_tokens.shape[1]),
            examples=len(examples),
            raw_tokens=layout.raw_tokens,
            blocks=layout.blocks,
            logits=self.logits,
        )

    def _for_encoder_decoder(self, rows: Sequence[Tokens], start_id: int) -> _Layout:
        inputs = self.padded([row.ids[: row.prompt_length] for row in rows])
        answers = [np.append(start_id, row.ids[row.prompt_length : -1]) for row in rows]
        inputs["decoder_input_ids"] = self.stack(answers, self.pad_id)
        next_tokens = _pad([_labels(row)[row.prompt_length :] for row in rows], IGNORED)
        return _Layout(inputs, next_tokens, raw_tokens=inputs["input_ids"].numel() + next_tokens.size)

    def _for_decoder(self, rows: Sequence[Tokens]) -> _Layout:
        # The last token predicts nothing, but it counts where the length picks the rotary scaling.
        sequences = [row.ids if self.rotary_border else row.ids[:-1] for row in rows]
        next_tokens = _pad([_labels(row)[1:] for row in rows], IGNORED, width=max(map(len, sequences)))
        lengths = [len(row.ids) for row in rows]
        packed = self._packed(sequences)
        if packed is None:
            return _Layout(self.padded(sequences), next_tokens, raw_tokens=len(rows) * max(lengths))
        inputs = self.row_inputs(packed.ids, packed.positions)
        blocks = None
        if self.attention == "sdpa":
            borders = Borders.of(packed, self.device) if self.varlen else None
            blocks = Blocks(self.tensor(packed.sources), self.tensor(packed.places), borders)
        return _Layout(inputs, next_tokens, raw_tokens=sum(lengths), packed=packed, blocks=blocks)

    def row_inputs(self, ids: np.ndarray, positions: np.ndarray) -> dict[str, Any]:
        """Returns a model's inputs for a packed row.

        Any attention but `sdpa` keeps its examples apart only with their own positions, no mask and no cache.
        """
        inputs = {"input_ids": self.tensor(ids[None]), "position_ids": self.tensor(positions[None])}
        if self.attention == "sdpa":
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
        return inputs

    def _packed(self, sequences: list[np.ndarray]) -> Row | None:
        """Returns the sequences in one row, or None if they are to be padded."""
        if not self.packing or (len(sequences) == 1 and not self.varlen):
            return None
        row = pack(sequences, share=self.sharing and self.attention == "sdpa")
        assert len(sequences[0]) == row.sources.shape[1], "the longest example must come first"
        if self.packing == "auto" and not self.varlen and not self._is_faster_than_padding(row):
            return None
        return row

    def _is_faster_than_padding(self, row: Row) -> bool:
        packed_tokens = len(row.ids)
        padded_tokens = row.sources.size
        if self.attention != "eager":
            return packed_tokens < 0.95 * padded_tokens
        # Eager attention pays for the whole row: as much as for the other layers once it is 4x the model's width.
        other_layers = 4 * self.hidden_size
        longest = row.sources.shape[1]
        return bool(packed_tokens * (other_layers + packed_tokens) < padded_tokens * (other_layers + longest))

    def padded(self, sequences: list[np.ndarray]) -> dict[str, Any]:
        # The mask comes from the lengths, never from the pad token, which may also be EOS.
        mask = self.stack([np.ones(len(sequence)) for sequence in sequences], 0)
        return {"input_ids": self.stack(sequences, self.pad_id), "attention_mask": mask}

    def prompts(self, prompts: Sequence[np.ndarray]) -> dict[str, Any]:
        """Returns the inputs for `generate`. A causal model's are padded on the left."""
        filler = np.full(1, self.pad_id)  # for an empty prompt, and for a rank that has none
        prompts = [ids if len(ids) else filler for ids in prompts] or [filler]
        if self.decoder_start_id is not None:
            return self.padded(prompts)
        backwards = self.padded([ids[::-1] for ids in prompts])
        return {name: tensor.flip(1) for name, tensor in backwards.items()}

    def stack(self, sequences: list[np.ndarray], fill: int) -> torch.Tensor:
        return self.tensor(_pad(sequences, fill))

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return to_device(array.astype(np.int64), self.device)


def _labels(row: Tokens) -> np.ndarray:
    return np.where(row.mask, row.ids, IGNORED)


def _pad(sequences: list[np.ndarray], fill: int, width: int = 0) -> np.ndarray:
    padded = np.full((len(sequences), max(width, *map(len, sequences))), fill, np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded
