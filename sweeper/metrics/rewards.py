"""Rewards a trial's sampled answers while its device goes on working. Each reward has a process for the whole trial."""

import queue
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from sweeper.errors import ScorerFailed
from sweeper.metrics import scorers
from sweeper.metrics.scoring import answer_scores, input_of, weighted_sums
from sweeper.protocol.examples import Completion, Question
from sweeper.spec.settings import Measure, RewardPart

Scores = list[float | None]  # for each answer of a group
_EPSILON = 1e-4  # TRL's, beside the standard deviation
_ROUNDING = 1e-8  # rewards that are spread by less are equal


@dataclass(frozen=True)
class AnswerGroup:
    """Holds the answers that were sampled for one prompt."""

    question: Question
    texts: list[str]
    completions: list[Completion]
    trainer_state: dict[str, float]


@dataclass(frozen=True)
class GroupRewards:
    by_name: dict[str, Scores]
    sums: Scores

    @property
    def advantages(self) -> list[float]:
        """Returns each answer's reward less the group's mean, over its standard deviation. No reward gives 0."""
        known = [reward for reward in self.sums if reward is not None]
        if len(known) < 2:
            return [0.0] * len(self.sums)
        mean = statistics.fmean(known)
        deviation = statistics.stdev(known)
        if deviation <= _ROUNDING:
            return [0.0] * len(self.sums)
        return [0.0 if reward is None else (reward - mean) / (deviation + _EPSILON) for reward in self.sums]

    @property
    def has_signal(self) -> bool:
        return any(self.advantages)


@dataclass(frozen=True)
class PendingRewards:
    parts: Mapping[str, RewardPart]
    futures: dict[str, Future[Scores]]

    def result(self, alive: Callable[[], None]) -> GroupRewards:
        """Waits for all of the group's rewards, or raises `ScorerFailed`."""
        while wait(self.futures.values(), timeout=1).not_done:
            alive()
        by_name = {name: future.result() for name, future in self.futures.items()}
        return GroupRewards(by_name, weighted_sums(self.parts, by_name))


class Rewards:
    """Close it when the trial ends."""

    def __init__(self, parts: Mapping[str, RewardPart], workdir: Path, eval_questions: Sequence[Question]) -> None:
        self.parts = parts
        columns = scorers.columns_of(eval_questions)
        self.rewards = {name: _Reward(name, part.measure, workdir, columns) for name, part in parts.items()}

    def submit(self, group: AnswerGroup) -> PendingRewards:
        """Returns at once."""
        return PendingRewards(self.parts, {name: reward.submit(group) for name, reward in self.rewards.items()})

    def close(self) -> None:
        for reward in self.rewards.values():
            reward.close()


class _Reward:
    """A thread talks to the reward's process. It hands over all the groups that have come since its last call."""

    def __init__(self, name: str, measure: Measure, workdir: Path, columns: list[str]) -> None:
        self.measure = measure
        self.columns = columns
        self.is_closed = False
        self.failure: Exception | None = None
        self.waiting: queue.SimpleQueue[tuple[AnswerGroup, Future[Scores]]] = queue.SimpleQueue()
        self.process = scorers.ScorerProcess(name, measure, workdir, self._give_up_if_closed, stays=True)
        self.thread = ThreadPoolExecutor(max_workers=1)
        self.thread.submit(self._scores_of, [])  # so that its imports run beside the first sampling

    def submit(self, group: AnswerGroup) -> Future[Scores]:
        future: Future[Scores] = Future()
        self.waiting.put((group, future))
        self.thread.submit(self._score_waiting)
        return future

    def close(self) -> None:
        self.is_closed = True
        self.thread.shutdown(cancel_futures=True)
        self.process.close()

    def _give_up_if_closed(self) -> None:
        if self.is_closed:
            raise ScorerFailed("The trial has ended.")

    def _score_waiting(self) -> None:
        taken = [self.waiting.get() for _ in range(self.waiting.qsize())]
        if not taken:
            return
        scores = self._scores_of([group for group, _ in taken])
        for group, future in taken:
            if self.failure:
                future.set_exception(self.failure)
            else:
                future.set_result(scores[: len(group.texts)])
                del scores[: len(group.texts)]

    def _scores_of(self, groups: list[AnswerGroup]) -> Scores:
        """Returns the scores of all their answers. From its first error on, it returns none, and keeps that error."""
        try:
            return [] if self.failure else self._ask(groups)
        except Exception as error:
            self.failure = error
            return []

    def _ask(self, groups: list[AnswerGroup]) -> Scores:
        if not groups:
            self.process.ask(questions=[], runs=[], columns=[], state=scorers.AT_THE_END)
            return []
        questions = [group.question for group in groups for _ in group.texts]
        texts = [text for group in groups for text in group.texts]
        completions = [completion for group in groups for completion in group.completions]
        run = input_of(self.measure, questions, texts, completions)
        columns = list(dict.fromkeys([*self.columns, *scorers.columns_of(questions)]))
        (rows,) = self.process.ask(questions, [run], columns, groups[0].trainer_state)["scores"]
        return answer_scores(self.measure, rows)
