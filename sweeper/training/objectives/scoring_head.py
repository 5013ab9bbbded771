"""What classification and reward modelling share: a head's logits for whole texts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sweeper.data.tokens.token_files import Tokens
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.objectives import Loss


class HeadLoss(Loss):
    width = 2

    def texts(self, collator: Collator, texts: Sequence[Tokens], labels: Sequence[int], examples: int) -> Batch:
        """With no texts, a filler: the rank must still join its peers' collectives."""
        collator, rows = replace(collator, pad_id=self.head["filler"]), texts or [Tokens(np.arange(2), np.zeros(2), 0)]
        inputs = collator.padded([row.ids for row in rows])
        if self.head["token_types"]:
            inputs["token_type_ids"] = collator.stack([row.mask for row in rows], 0)
        targets, raw = collator.tensor(np.array(labels)), inputs["input_ids"].numel()
        inputs |= {} if self.head["encoder"] else {"use_cache": False}
        return Batch(inputs, targets, targets, targets, examples, raw, None, collator.logits)

    def logits(self, wrapped: Any, model: Any, batch: Batch) -> torch.Tensor:
        """A decoder reads its last token that is not the config's pad token, and no text ends in the filler."""
        config = model.config.get_text_config()
        config.pad_token_id = self.head["filler"]
        try:
            return wrapped(**batch.inputs).logits.to(batch.targets.device, torch.float64)
        finally:
            config.pad_token_id = self.head["pad_id"]
