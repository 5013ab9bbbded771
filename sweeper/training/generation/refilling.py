"""Continuous batching: greedy answers in a fixed cache, whose finished rows go to the prompts that wait."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from sweeper.training.batching.collator import Collator
from sweeper.training.generation.cache import CachedModel

TOKENS_BETWEEN_READS = 4  # An answer that ends sooner is computed in vain until then.
_REFILL_SHARE = 1 / 8  # of the rows must be free, since reading new prompts takes a pass of its own
_MOST_TOKENS_READ = {"cuda": 4096, "cpu": 1024}  # in one pass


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


class RefillingBatch:
    """The answers that are under way always have the cache's first rows, in their order."""

    def __init__(self, model: Any, collator: Collator, answers: list[Answer], rows: int, stops: list[int]) -> None:
        length = max(len(answer.prompt) + answer.most_tokens for answer in answers)
        self.cached = CachedModel(model, collator, min(rows, len(answers)), length)
        self.collator = collator
        self.stops = set(stops)
        self.most_tokens_read = _MOST_TOKENS_READ[collator.device.type]
        self.shared = _shared_length([answer.prompt for answer in answers])
        self.waiting = deque(sorted(answers, key=lambda answer: -len(answer.prompt)))
        self.active: list[Answer] = []

    def run(self, pulse: Callable[[], None]) -> None:
        """Finishes all the answers."""
        if self.shared:
            self._read(0, [self.waiting[0].prompt[: self.shared]], start=0)
            self.cached.spread_first_row(self.shared)
        while self.waiting or self.active:
            if self._free_rows() >= _REFILL_SHARE * self.cached.rows:
                self._refill(pulse)
            self._extend()
            self._free_finished_rows()
            pulse()

    def _free_rows(self) -> int:
        return self.cached.rows - len(self.active)

    def _refill(self, pulse: Callable[[], None]) -> None:
        while self.waiting and self._free_rows():
            fitting = max(1, self.most_tokens_read // (len(self.waiting[0].prompt) - self.shared))
            admitted = [self.waiting.popleft() for _ in range(min(fitting, self._free_rows(), len(self.waiting)))]
            first_row = len(self.active)
            self.cached.clear(slice(first_row, first_row + len(admitted)), start=self.shared)
            logits = self._read(first_row, [answer.prompt for answer in admitted], start=self.shared)
            for answer, token in zip(admitted, logits.argmax(1).tolist(), strict=True):
                answer.tokens = []
                answer.extend([token], self.stops)
            self.active += admitted
            self._free_finished_rows()
            pulse()

    def _read(self, first_row: int, prompts: list[np.ndarray], start: int) -> torch.Tensor:
        """Returns the logits after each prompt. One that is too long for a pass comes alone, and takes several."""
        for offset in range(start, len(prompts[0]), self.most_tokens_read):
            parts = [ids[offset : offset + self.most_tokens_read] for ids in prompts]
            logits = self.cached.read(first_row, parts, offset)
        return logits

    def _extend(self) -> None:
        """Adds a few tokens to each answer. Each goes from one pass to the next without leaving the device."""
        if not self.active:
            return
        room = np.array([answer.most_tokens - len(answer.tokens) for answer in self.active])
        steps = np.arange(min(TOKENS_BETWEEN_READS, room.max()))
        # An answer that has no more room stays where it is, since a model may know no later position.
        positions = np.array([answer.position for answer in self.active]) + np.minimum(steps[:, None], room - 1)
        tokens = self.collator.tensor(np.array([answer.tokens[-1] for answer in self.active]))
        made = []
        for on_device, on_host in zip(self.collator.tensor(positions), positions, strict=True):
            tokens = self.cached.step(tokens, on_device, int(on_host.max())).argmax(1)
            made.append(tokens)
        for answer, new_tokens in zip(self.active, torch.stack(made, 1).tolist(), strict=True):
            answer.extend(new_tokens, self.stops)

    def _free_finished_rows(self) -> None:
        """Moves the last unfinished answers into the rows of the finished ones."""
        count = sum(not answer.is_finished for answer in self.active)
        holes = [row for row in range(count) if self.active[row].is_finished]
        last = [row for row in range(count, len(self.active)) if not self.active[row].is_finished]
        if holes:
            written = max(answer.position for answer in self.active) + TOKENS_BETWEEN_READS
            self.cached.move(last, holes, length=written)
        for hole, row in zip(holes, last, strict=True):
            self.active[hole] = self.active[row]
        del self.active[count:]


def _shared_length(prompts: list[np.ndarray]) -> int:
    """Returns how many tokens several prompts all begin with, leaving each at least one of its own."""
    if len(prompts) == 1:
        return 0
    most = min(map(len, prompts)) - 1
    is_alike = (np.stack([ids[:most] for ids in prompts]) == prompts[0][:most]).all(0)
    return int(np.logical_and.accumulate(is_alike).sum())
