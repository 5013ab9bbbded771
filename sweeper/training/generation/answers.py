"""An answer that is under way, and how its next token is chosen."""

from dataclasses import dataclass, field

import numpy as np
import torch


@dataclass(eq=False)
class Answer:
    prompt: np.ndarray
    most_tokens: int
    tokens: list[int] = field(default_factory=list)
    is_finished: bool = False

    def extend(self, tokens: list[int], stops: set[int]) -> None:
        for token in tokens:
            if not self.is_finished:
                self.tokens.append(token)
                self.is_finished = token in stops or len(self.tokens) == self.most_tokens

    @property
    def position(self) -> int:
        """That of its latest token, which the model has yet to read."""
        return len(self.prompt) + len(self.tokens) - 1


class Greedy:
    """Takes the likeliest token. `Sampler` is the other way to choose."""

    def begin(self, answers: list[Answer]) -> None:
        """Starts these answers, also where a batch that ran out of memory had begun them."""
        for answer in answers:
            answer.tokens = []

    def choose(self, answers: list[Answer], logits: torch.Tensor) -> torch.Tensor:
        """Returns each answer's next token, without waiting for the device."""
        return logits.argmax(1)
