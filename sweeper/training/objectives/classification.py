"""A classifier: the cross-entropy of each text's one label."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from sweeper.data.tokens.token_files import Split
from sweeper.protocol.examples import Examples
from sweeper.training.batching.collator import Batch
from sweeper.training.batching.transfer import to_device
from sweeper.training.objectives.scoring_head import LabelLoss


class Classification(LabelLoss):
    def outputs(self, wrapped: Any, model: Any, batch: Batch) -> torch.Tensor:
        """Returns each text's loss and predicted class."""
        logits = self.logits(wrapped, model, batch)[: batch.examples]
        return torch.stack([cross_entropy(logits, batch.targets, reduction="none"), logits.argmax(1)], 1)

    def share(self, outputs: torch.Tensor, split: Split, rows: np.ndarray, step: np.ndarray) -> torch.Tensor:
        if self.train.class_weights == "none":
            return outputs[:, 0].sum() / len(step)
        # As in torch's weighted cross-entropy, a step's loss is divided by the sum of its examples' weights.
        weights = 1 / split.labels.counts[split.labels.as_targets(rows)]
        step_weights = 1 / split.labels.counts[split.labels.as_targets(step)]
        return (outputs[:, 0] * to_device(weights, outputs.device)).sum() / step_weights.sum()

    def scored(self, outputs: np.ndarray, split: Split) -> Examples:
        labels = split.labels.as_targets(np.arange(len(split)))
        predictions = outputs[:, 1].astype(int)
        is_right = (labels == predictions).astype(float)
        pairs = np.stack([labels, predictions], 1)
        return Examples(
            losses=outputs[:, 0].tolist(), scores={"accuracy": is_right.tolist()}, counts={"macro_f1": pairs.tolist()}
        )

    def predictions(self, outputs: np.ndarray) -> list[str]:
        return [self.head.labels[int(number)] for number in outputs[:, 1]]

    def explosion_limit(self, first_loss: float, vocabulary_size: int) -> float:
        return max(2 * first_loss, 2 * math.log(len(self.head.labels)) + 2)


LOSS = Classification
