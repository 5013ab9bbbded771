"""What DPO and ORPO share: the summed negative log-likelihoods of a pair's answers."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sweeper.data.tokens.token_files import Split, Tokens
from sweeper.protocol.examples import Examples
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.objectives import Loss, sft

CHOSEN, REJECTED, PROMPT = range(3)  # the columns of the outputs


class PreferenceLoss(Loss):
    width = 3
    keeps_dropout = False
    trains_on_prompt = False

    def batch(self, collator: Collator, split: Split, rows: np.ndarray, training: bool) -> Batch:
        """Packing finds that the two sides begin alike, and computes the prompt once."""
        sides: list[tuple[Tokens, np.ndarray]] = []  # each with the place in the outputs of each of its targets
        for index, row in enumerate(rows):
            for side, tokens in enumerate(split.sequences(row)):
                is_whole = training and self.trains_on_prompt and side == CHOSEN
                mask = np.arange(len(tokens.ids)) > 0 if is_whole else tokens.mask
                sides.append(
                    (replace(tokens, mask=mask), index * self.width + np.where(tokens.mask, side, PROMPT)[mask])
                )
        sides.sort(key=lambda each: -len(each[0].ids))
        batch = collator([tokens for tokens, _ in sides])
        owners = collator.tensor(np.concatenate([places for _, places in sides])) if sides else batch.owners
        return replace(batch, owners=owners, examples=len(rows))

    def outputs(self, wrapped: Any, model: Any, batch: Batch) -> torch.Tensor:
        return sft.summed(wrapped, model, batch, self.width)

    def scored(self, outputs: np.ndarray, split: Split) -> Examples:
        gains = self.reference[split.name] - outputs
        margins = gains[:, CHOSEN] - gains[:, REJECTED]
        scores = {"preference_accuracy": (np.sign(margins) + 1) / 2, "preference_margin": margins}
        return Examples(outputs[:, CHOSEN].tolist(), scores={name: own.tolist() for name, own in scores.items()})


def answer_lengths(split: Split, rows: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    counts = [[int(side.mask.sum()) for side in split.sequences(row)] for row in rows]
    return like.new_tensor(counts).reshape(-1, 2)
