"""Direct preference optimisation, against the untuned model's stored log-probabilities."""

import numpy as np
import torch
from torch.nn.functional import softplus

from sweeper.data.tokens.token_files import Split
from sweeper.training.batching.transfer import to_device
from sweeper.training.objectives.preference import CHOSEN, PROMPT, REJECTED, PreferenceLoss, answer_lengths


class Dpo(PreferenceLoss):
    trains_on_reference = True

    def share(self, outputs: torch.Tensor, split: Split, rows: np.ndarray, step: np.ndarray) -> torch.Tensor:
        beta = self.train.beta
        untuned = to_device(self.reference[split.name][rows], outputs.device)
        gains = (untuned - outputs)[:, :PROMPT]
        if self.train.dpo_loss == "ipo":  # per token, as in TRL
            gains = gains / answer_lengths(split, rows, gains)
            return (gains[:, CHOSEN] - gains[:, REJECTED] - 1 / (2 * beta)).square().sum() / len(step)
        return softplus(beta * (gains[:, REJECTED] - gains[:, CHOSEN])).sum() / len(step)

    def explosion_limit(self, first_loss: float, vocabulary_size: int) -> float:
        """The loss starts at log 2, or IPO's at 1 / (2 beta)^2. A small batch may reach a few times that."""
        return max(10 * first_loss, 5)


LOSS = Dpo
