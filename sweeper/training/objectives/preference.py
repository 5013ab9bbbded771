"""What DPO and ORPO share: the summed negative log-likelihoods of a pair's answers."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sweeper.data.tokens.token_files import Split, Tokens
from sweeper.metrics.preference import preference_scores
from sweeper.protocol.examples import Examples
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.batching.transfer import to_device
from sweeper.training.objectives import Loss, sft

CHOSEN, REJECTED, PROMPT = range(3)  # the columns of the outputs


class PreferenceLoss(Loss):
    width = 3
    keeps_dropout = False
    trains_on_prompt = False

    def batch(self, collator: Collator, split: Split, rows: np.ndarray, training: bool) -> Batch:
        """Returns both sides of each pair as examples. Packing finds that they begin alike, and shares the prompt."""
        sides: list[tuple[Tokens, np.ndarray]] = []  # each with the place in the outputs of each of its targets
        for index, row in enumerate(rows):
            for side, tokens in enumerate(split.sequences(row)):
                mask = tokens.mask
                if training and self.trains_on_prompt and side == CHOSEN:
                    mask = np.arange(len(tokens.ids)) > 0
                columns = np.where(tokens.mask, side, PROMPT)[mask]
                sides.append((replace(tokens, mask=mask), index * self.width + columns))
        sides.sort(key=lambda side: -len(side[0].ids))
        batch = collator([tokens for tokens, _ in sides])
        if not sides:
            return batch
        owners = collator.tensor(np.concatenate([places for _, places in sides]))
        return replace(batch, owners=owners, examples=len(rows))

    def outputs(self, wrapped: Any, model: Any, batch: Batch) -> torch.Tensor:
        return sft.summed(wrapped, model, batch, self.width)

    def scored(self, outputs: np.ndarray, split: Split) -> Examples:
        scores = preference_scores(outputs, untuned=self.reference[split.name])
        return Examples(outputs[:, CHOSEN].tolist(), scores=scores)


def answer_lengths(split: Split, rows: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    counts = [[int(side.mask.sum()) for side in split.sequences(row)] for row in rows]
    return to_device(np.array(counts, float).reshape(-1, 2), like.device)
