"""Odds-ratio preference optimisation: the chosen side's loss, and the odds of the two answers per token."""

import numpy as np
import torch
from torch.nn.functional import softplus

from sweeper.data.tokens.token_files import Split
from sweeper.training.objectives.preference import CHOSEN, PROMPT, REJECTED, PreferenceLoss, answer_lengths


class Orpo(PreferenceLoss):
    trains_on_prompt = True  # as in TRL

    def share(self, outputs: torch.Tensor, split: Split, rows: np.ndarray, step: np.ndarray) -> torch.Tensor:
        means = (outputs[:, :PROMPT] / answer_lengths(split, rows, outputs)).clamp(min=1e-12)  # odds stay finite
        odds = -means - torch.log(-torch.expm1(-means))
        likelihood = (outputs[:, CHOSEN] + outputs[:, PROMPT]).sum() / int((split.first_lengths[step] - 1).sum())
        return likelihood + self.train.beta * softplus(odds[:, REJECTED] - odds[:, CHOSEN]).sum() / len(step)


LOSS = Orpo
