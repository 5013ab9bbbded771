"""A classifier with any number of labels to a text: the binary cross-entropy of each class, averaged."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from sweeper.data.rows.examples import label_text
from sweeper.data.tokens.token_files import Split
from sweeper.protocol.examples import Examples
from sweeper.training.batching.collator import Batch
from sweeper.training.batching.transfer import to_device
from sweeper.training.objectives.scoring_head import LabelLoss


@dataclass
class Multilabel(LabelLoss):
    def __post_init__(self) -> None:
        self.width = 1 + len(self.head.labels)

    def outputs(self, wrapped: Any, model: Any, batch: Batch) -> torch.Tensor:
        """Returns each text's loss, and then its logits."""
        logits = self.logits(wrapped, model, batch)[: batch.examples]
        losses = binary_cross_entropy_with_logits(logits, batch.targets, reduction="none")
        return torch.cat([losses.mean(1, keepdim=True), logits], 1)

    def share(self, outputs: torch.Tensor, split: Split, rows: np.ndarray, step: np.ndarray) -> torch.Tensor:
        if self.train.class_weights == "none":
            return outputs[:, 0].sum() / len(step)
        positives = np.maximum(split.labels.counts, 1)
        negatives = np.maximum(len(split) - split.labels.counts, 1)
        losses = binary_cross_entropy_with_logits(
            outputs[:, 1:],
            to_device(split.labels.as_targets(rows), outputs.device),
            pos_weight=to_device(negatives / positives, outputs.device),
            reduction="none",
        )
        return losses.mean(1).sum() / len(step)

    def scored(self, outputs: np.ndarray, split: Split) -> Examples:
        by_class = []
        in_all = []
        for example, predicted in enumerate(_predicted_classes(outputs)):
            labels = split.labels.classes_of(example)
            by_class.append([labels, predicted, len(self.head.labels)])
            in_all.append([len(set(labels) & set(predicted)), len(labels) + len(predicted)])
        return Examples(losses=outputs[:, 0].tolist(), counts={"micro_f1": in_all, "macro_f1": by_class})

    def predictions(self, outputs: np.ndarray) -> list[str]:
        names = self.head.labels
        return [label_text(tuple(names[number] for number in classes)) for classes in _predicted_classes(outputs)]

    def explosion_limit(self, first_loss: float, vocabulary_size: int) -> float:
        return max(4 * first_loss, 5)


def _predicted_classes(outputs: np.ndarray) -> list[list[int]]:
    """Returns each example's classes whose probability is above one half."""
    return [np.flatnonzero(logits > 0).tolist() for logits in outputs[:, 1:]]


LOSS = Multilabel
