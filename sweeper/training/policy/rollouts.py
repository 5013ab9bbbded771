"""Samples a group of answers for each prompt. A group goes to the rewards as soon as it is whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sweeper.data.questions import AskedRows, prompt_ids
from sweeper.data.tokens.token_files import Split, Tokens
from sweeper.metrics.rewards import AnswerGroup, GroupRewards, PendingRewards, Rewards
from sweeper.training.generation import Generator
from sweeper.training.generation.answers import Answer
from sweeper.training.generation.sampling import Sampler


@dataclass(eq=False)
class Group:
    row: int  # of the training split
    answers: list[Answer]
    pending: PendingRewards | None = None  # once all its answers are finished
    # For all its answers' tokens, one after another, as they were when each was drawn.
    entropies: np.ndarray = field(default_factory=lambda: np.empty(0))
    log_probabilities: np.ndarray = field(default_factory=lambda: np.empty(0))

    def sequences(self) -> list[Tokens]:
        """Returns each answer behind its prompt. One that was cut off is trained like any other, as in TRL."""
        sequences = []
        for answer in self.answers:
            ids = np.concatenate([answer.prompt, answer.tokens])
            sequences.append(Tokens(ids, np.arange(len(ids)) >= len(answer.prompt), len(answer.prompt)))
        return sequences

    @property
    def lengths(self) -> list[int]:
        return [len(answer.tokens) for answer in self.answers]


class Rollouts:
    def __init__(
        self, split: Split, generator: Generator, rewards: Rewards, group_size: int, temperature: float
    ) -> None:
        self.split = split
        self.questions = AskedRows(split)
        self.decoder = generator.decoder
        self.alive = generator.pulse
        self.generator = replace(generator, pulse=self._submit_whole_groups)
        self.rewards = rewards
        self.group_size = group_size
        self.temperature = temperature
        self.unfinished: list[Group] = []
        self.trainer_state: dict[str, float] = {}

    def sample(self, model: Any, rows: Sequence[int], seed: int, trainer_state: dict[str, float]) -> list[Group]:
        """Returns a group for each row, those whose answers are shortest first: their rewards are the first to come."""
        groups = [self._blank_group(model, row) for row in rows]
        step = int(trainer_state["global_step"])
        seeds = {}
        for group in groups:
            for place, answer in enumerate(group.answers):
                seeds[answer] = (seed, step, group.row, place)
        sampler = Sampler(seeds, self.temperature)
        self.unfinished = list(groups)
        self.trainer_state = trainer_state
        self.generator.answer_all(model, list(seeds), sampler)
        self._submit_whole_groups()
        by_token = sampler.by_token()
        for group in groups:
            group.entropies, group.log_probabilities = np.concatenate([by_token[answer] for answer in group.answers]).T
        return sorted(groups, key=lambda group: max(group.lengths))

    def rewards_of(self, group: Group) -> GroupRewards:
        """Waits for them if need be, or raises `ScorerFailed`."""
        assert group.pending is not None
        return group.pending.result(self.alive)

    def is_cut(self, answer: Answer) -> bool:
        return self.decoder.end(answer.tokens) is None

    def _blank_group(self, model: Any, row: int) -> Group:
        prompt = prompt_ids(self.split, row)
        return Group(row, [self.generator.blank_answer(model, prompt) for _ in range(self.group_size)])

    def _submit_whole_groups(self) -> None:
        self.alive()
        for group in list(self.unfinished):
            if all(answer.is_finished for answer in group.answers):
                self.unfinished.remove(group)
                question = self.questions[group.row]
                answered = self.decoder.answers(
                    [answer.tokens for answer in group.answers], [question] * self.group_size
                )
                texts = AnswerGroup(question, answered.answers, answered.completions, self.trainer_state)
                group.pending = self.rewards.submit(texts)
