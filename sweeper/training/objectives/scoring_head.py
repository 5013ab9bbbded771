"""What classifiers, regressions and reward models share: a head's logits for whole texts."""

import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sweeper.data.summary import HeadFacts
from sweeper.data.tokens.token_files import Split, Tokens
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.batching.transfer import to_device
from sweeper.training.kernels.attention import attending_by
from sweeper.training.objectives import Loss


class HeadLoss(Loss):
    head: HeadFacts
    width = 2

    def texts(self, collator: Collator, texts: Sequence[Tokens], labels: np.ndarray, examples: int) -> Batch:
        """Returns their batch. With no texts it is a filler: the rank must still join its peers' collectives."""
        collator = replace(collator, pad_id=self.head.filler_id)
        rows = texts or [Tokens(np.arange(2), np.zeros(2), 0)]
        inputs = collator.padded([row.ids for row in rows])
        if self.head.has_token_types:
            inputs["token_type_ids"] = collator.stack([row.mask for row in rows], 0)
        if not self.head.is_encoder:
            inputs["use_cache"] = False
        targets = to_device(labels, collator.device)
        return Batch(
            inputs=inputs,
            positions=targets,  # a head reads neither these nor the owners
            targets=targets,
            owners=targets,
            examples=examples,
            raw_tokens=inputs["input_ids"].numel(),
            blocks=None,
            logits=collator.logits,
        )

    def logits(self, wrapped: Any, model: Any, batch: Batch) -> torch.Tensor:
        """Runs the model. A decoder's head reads the last token that is not padding, and no text ends in the filler."""
        config = model.config.get_text_config()
        config.pad_token_id = self.head.filler_id
        try:
            with attending_by(None):
                return wrapped(**batch.inputs).logits.to(batch.targets.device, torch.float64)
        finally:
            config.pad_token_id = self.head.pad_id


class LabelLoss(HeadLoss):
    """The loss of texts that have labels. The first of an example's outputs is its unweighted loss."""

    def batch(self, collator: Collator, split: Split, rows: np.ndarray, training: bool) -> Batch:
        return self.texts(collator, [split[row] for row in rows], split.labels.as_targets(rows), len(rows))

    @abc.abstractmethod
    def predictions(self, outputs: np.ndarray) -> list[str]:
        """Returns each example's prediction as text."""
