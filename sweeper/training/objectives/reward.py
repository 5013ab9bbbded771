"""A reward model: one score for a text, higher for the chosen side of a pair."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import softplus

from sweeper.data.tokens.token_files import Split
from sweeper.protocol.examples import Examples
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.objectives.scoring_head import HeadLoss


class Reward(HeadLoss):
    keeps_dropout = False

    def batch(self, collator: Collator, split: Split, rows: np.ndarray, training: bool) -> Batch:
        sides = [side for row in rows for side in split.sequences(row)]
        return self.texts(collator, sides, labels=np.empty(0), examples=len(rows))

    def outputs(self, wrapped: Any, model: Any, batch: Batch) -> torch.Tensor:
        return self.logits(wrapped, model, batch)[: 2 * batch.examples].reshape(batch.examples, 2)

    def share(self, outputs: torch.Tensor, split: Split, rows: np.ndarray, step: np.ndarray) -> torch.Tensor:
        return softplus(outputs[:, 1] - outputs[:, 0]).sum() / len(step)

    def scored(self, outputs: np.ndarray, split: Split) -> Examples:
        margins = outputs[:, 0] - outputs[:, 1]
        right = (np.sign(margins) + 1) / 2
        return Examples(np.logaddexp(0, -margins).tolist(), scores={"preference_accuracy": right.tolist()})

    def explosion_limit(self, first_loss: float, vocabulary_size: int) -> float:
        return max(4 * first_loss, 5)


LOSS = Reward
