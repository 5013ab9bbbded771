"""Continuous batching: answers in a fixed cache, whose finished rows go to the prompts that wait."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sweeper.training.batching.collator import Collator
from sweeper.training.generation.answers import Answer, Greedy
from sweeper.training.generation.cache import CachedModel

TOKENS_BETWEEN_READS = 4  # An answer that ends sooner is computed in vain until then.
_REFILL_SHARE = 1 / 8  # of the rows must be free, since reading new prompts takes a pass of its own
_MOST_TOKENS_READ = {"cuda": 4096, "cpu": 1024}  # in one pass


class RefillingBatch:
    """The answers that are under way always have the cache's first rows, in their order."""

    def __init__(
        self, model: Any, collator: Collator, answers: list[Answer], rows: int, stops: list[int], chooser: Greedy
    ) -> None:
        length = max(len(answer.prompt) + answer.most_tokens for answer in answers)
        self.cached = CachedModel(model, collator, min(rows, len(answers)), length)
        self.collator = collator
        self.stops = set(stops)
        self.chooser = chooser
        self.most_tokens_read = _MOST_TOKENS_READ[collator.device.type]
        groups = _by_prompt(answers, most=self.cached.rows)
        self.shared = _shared_length([group[0].prompt for group in groups])
        self.waiting = deque(sorted(groups, key=lambda group: -len(group[0].prompt)))
        self.active: list[Answer] = []

    def run(self, pulse: Callable[[], None]) -> None:
        """Finishes all the answers."""
        if self.shared:
            self._read(0, [self.waiting[0][0].prompt[: self.shared]], start=0)
            self.cached.spread_first_row(self.shared)
        while self.waiting or self.active:
            if self._free_rows() >= _REFILL_SHARE * self.cached.rows:
                while groups := self._admit():
                    self._begin(groups)
                    pulse()
            self._extend()
            self._free_finished_rows()
            pulse()

    def _free_rows(self) -> int:
        return self.cached.rows - len(self.active)

    def _admit(self) -> list[list[Answer]]:
        """Takes as many waiting groups as there are rows for, and as one pass can read the prompts of."""
        if not self.waiting:
            return []
        fitting = max(1, self.most_tokens_read // (len(self.waiting[0][0].prompt) - self.shared))
        free_rows = self._free_rows()
        groups: list[list[Answer]] = []
        while self.waiting and len(groups) < fitting and len(self.waiting[0]) <= free_rows:
            groups.append(self.waiting.popleft())
            free_rows -= len(groups[-1])
        return groups

    def _begin(self, groups: list[list[Answer]]) -> None:
        """Reads each prompt into one row, copies that for the rest of its group, and gives all their first tokens."""
        first_row = len(self.active)
        answers = [group[0] for group in groups]
        owners = list(range(len(groups)))  # for each answer, its group
        for number, (_, *others) in enumerate(groups):
            answers += others
            owners += [number] * len(others)
        self.cached.clear(slice(first_row, first_row + len(answers)), start=self.shared)
        logits = self._read(first_row, [group[0].prompt for group in groups], start=self.shared)
        if len(answers) > len(groups):
            sources = [first_row + owner for owner in owners[len(groups) :]]
            targets = list(range(first_row + len(groups), first_row + len(answers)))
            self.cached.move(sources, targets, length=len(answers[0].prompt))
            logits = logits.index_select(0, self.collator.tensor(np.array(owners)))
        self.chooser.begin(answers)
        for answer, token in zip(answers, self.chooser.choose(answers, logits).tolist(), strict=True):
            answer.extend([token], self.stops)
        self.active += answers
        self._free_finished_rows()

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
            tokens = self.chooser.choose(self.active, self.cached.step(tokens, on_device, int(on_host.max())))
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


def _by_prompt(answers: list[Answer], most: int) -> list[list[Answer]]:
    """Returns the answers in groups that have the same prompt, and no more than `most` members."""
    by_content = defaultdict(list)
    for answer in answers:
        by_content[answer.prompt.tobytes()].append(answer)
    return [alike[start : start + most] for alike in by_content.values() for start in range(0, len(alike), most)]


def _shared_length(prompts: list[np.ndarray]) -> int:
    """Returns how many tokens several prompts all begin with, leaving each at least one of its own."""
    if len(prompts) == 1:
        return 0
    most = min(map(len, prompts)) - 1
    is_alike = (np.stack([ids[:most] for ids in prompts]) == prompts[0][:most]).all(0)
    return int(np.logical_and.accumulate(is_alike).sum())
