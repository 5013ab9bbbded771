"""Group relative policy optimisation. Its steps are in `training/policy/`, and its eval loss is the references'."""

import math

import torch

from sweeper.training.objectives.sft import Sft


class Grpo(Sft):
    keeps_dropout = False  # the model that is trained must be the one that sampled

    def token_losses(self, log_probabilities: torch.Tensor, advantages: torch.Tensor, kl: torch.Tensor) -> torch.Tensor:
        """Returns each sampled token's loss.

        The answers are the present weights' own, so the ratio is 1 and is never clipped. It carries the gradient, and
        weights the divergence too, as in TRL.
        """
        ratio = (log_probabilities - log_probabilities.detach()).exp()
        return ratio * (self.train.beta * kl - advantages)

    def divisor(self, answers: int, tokens: int, max_new_tokens: int) -> int:
        """Returns what the summed loss of a step with so many answers and sampled tokens is divided by."""
        if self.train.grpo_loss == "dr_grpo":
            return answers * max_new_tokens
        return tokens

    def explosion_limit(self, first_loss: float, vocabulary_size: int) -> float:
        """The loss has either sign, and says nothing of how good the model is."""
        return math.inf


LOSS = Grpo


def kl_estimates(log_probabilities: torch.Tensor, untuned: torch.Tensor) -> torch.Tensor:
    """Returns Schulman's estimate of the divergence from the untuned model at each token. It is never negative."""
    gaps = untuned - log_probabilities
    return gaps.expm1() - gaps
