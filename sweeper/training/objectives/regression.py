"""A regression: the squared error of one number for each text.

It trains on standardised labels, so that their unit does not matter. All scores are in the labels' own unit.
"""

from typing import Any

import numpy as np
import torch

from sweeper.data.tokens.token_files import Split
from sweeper.protocol.examples import Examples
from sweeper.training.batching.collator import Batch
from sweeper.training.objectives.scoring_head import LabelLoss

# The columns of the outputs, after the squared error.
PREDICTION = 1
STANDARDISED_LOSS = 2


class Regression(LabelLoss):
    width = 3

    def outputs(self, wrapped: Any, model: Any, batch: Batch) -> torch.Tensor:
        units = model.label_units
        predictions = units.shift + units.scale * self.logits(wrapped, model, batch)[: batch.examples, 0]
        losses = (predictions - batch.targets).square()
        return torch.stack([losses, predictions, losses / units.scale**2], 1)

    def share(self, outputs: torch.Tensor, split: Split, rows: np.ndarray, step: np.ndarray) -> torch.Tensor:
        return outputs[:, STANDARDISED_LOSS].sum() / len(step)

    def scored(self, outputs: np.ndarray, split: Split) -> Examples:
        losses = outputs[:, 0]
        pairs = np.stack([split.labels.as_targets(np.arange(len(split))), outputs[:, PREDICTION]], 1)
        return Examples(
            losses=losses.tolist(),
            scores={"mae": np.sqrt(losses).tolist()},
            counts={"rmse": [[loss, 1] for loss in losses.tolist()], "spearman": pairs.tolist()},
        )

    def predictions(self, outputs: np.ndarray) -> list[str]:
        return [f"{prediction:.7g}" for prediction in outputs[:, PREDICTION]]

    def explosion_limit(self, first_loss: float, vocabulary_size: int) -> float:
        """Always answering the mean has a loss of 1."""
        return max(4 * first_loss, 20)


LOSS = Regression
