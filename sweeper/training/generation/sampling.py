"""Draws tokens at a temperature. Each answer has random numbers of its own, so no batch and no rank changes it.

A token is the winner of a race in which each has an exponential time, over its probability. Rounding changes that
winner only in a near tie, whereas a point on the cumulative distribution would move with every rare token before it.
The race is run twice, among blocks of the vocabulary and then within one block. That takes some hundred random
numbers in place of one for each token, so the host can draw them, and they are the same on any device.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.nn.functional import pad

from sweeper.training.batching.transfer import to_device
from sweeper.training.generation.answers import Answer, Greedy


class Sampler(Greedy):
    def __init__(self, seeds: Mapping[Answer, Sequence[int]], temperature: float) -> None:
        self.seeds = seeds
        self.temperature = temperature
        self.generators: dict[Answer, np.random.Generator] = {}
        self.draws: list[torch.Tensor] = []  # for each row of each draw, the entropy and the token's log-probability
        self.draw_count = 0
        self.places: dict[Answer, list[int]] = {}  # of its tokens, among the rows of all draws

    def begin(self, answers: list[Answer]) -> None:
        super().begin(answers)
        for answer in answers:
            self.generators[answer] = np.random.default_rng(self.seeds[answer])
            self.places[answer] = []

    def choose(self, answers: list[Answer], logits: torch.Tensor) -> torch.Tensor:
        vocabulary = logits.shape[1]
        side = math.ceil(math.sqrt(vocabulary))
        times = np.stack([self.generators[answer].standard_exponential((2, side), np.float32) for answer in answers])
        block_times, token_times = to_device(times, logits.device).clamp(min=1e-30).unbind(1)

        log_probabilities = (logits.float() / self.temperature).log_softmax(1).clamp_(min=-1e4)
        probabilities = log_probabilities.exp()
        blocks = pad(probabilities, (0, side**2 - vocabulary)).view(-1, side, side)
        rows = torch.arange(len(answers), device=logits.device)
        block = (blocks.sum(2) / block_times).argmax(1)
        tokens = block * side + (blocks[rows, block] / token_times).argmax(1)

        entropies = -probabilities.mul_(log_probabilities).sum(1)
        self._note(answers, torch.stack([entropies, log_probabilities[rows, tokens]], 1))
        return tokens

    def _note(self, answers: list[Answer], draw: torch.Tensor) -> None:
        for place, answer in enumerate(answers, self.draw_count):
            self.places[answer].append(place)
        self.draws.append(draw)
        self.draw_count += len(answers)

    def by_token(self) -> dict[Answer, np.ndarray]:
        """Returns a row for each token of each answer: the entropy there, and the token's log-probability."""
        if not self.draws:
            return {}
        table = torch.cat(self.draws).cpu().numpy()
        return {answer: table[places[: len(answer.tokens)]] for answer, places in self.places.items()}
