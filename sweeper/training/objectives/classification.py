"""A classifier: the cross-entropy of each text's one label."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from sweeper.data.tokens.token_files import Split
from sweeper.protocol.examples import Examples
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.objectives.scoring_head import HeadLoss


class Classification(HeadLoss):
    def batch(self, collator: Collator, split: Split, rows: np.ndarray, training: bool) -> Batch:
        return self.texts(collator, [split[row] for row in rows], split.labels[rows].tolist(), len(rows))

    def outputs(self, wrapped: Any, model: Any, batch: Batch) -> torch.Tensor:
        """Returns each text's loss and predicted class."""
        logits = self.logits(wrapped, model, batch)[: batch.examples]
        return torch.stack([cross_entropy(logits, batch.targets, reduction="none"), logits.argmax(1)], 1)

    def share(self, outputs: torch.Tensor, split: Split, rows: np.ndarray, step: np.ndarray) -> torch.Tensor:
        return outputs[:, 0].sum() / len(step)

    def scored(self, outputs: np.ndarray, split: Split) -> Examples:
        predictions = outputs[:, 1].astype(int)
        is_right = (split.labels == predictions).astype(float)
        pairs = np.stack([split.labels, predictions], 1)
        return Examples(
            losses=outputs[:, 0].tolist(), scores={"accuracy": is_right.tolist()}, counts={"macro_f1": pairs.tolist()}
        )

    def explosion_limit(self, first_loss: float, vocabulary_size: int) -> float:
        return max(2 * first_loss, 2 * math.log(len(self.head.labels)) + 2)


LOSS = Classification
