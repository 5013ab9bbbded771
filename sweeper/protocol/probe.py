"""What the untuned model's sampled answers showed, before a `grpo` study's first trial."""

from dataclasses import dataclass
from typing import Any, Self

from sweeper.protocol.keys import Keyed

_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class SampledAnswer(Keyed, keys="place text is_cut scores"):
    place: str  # of its prompt's row
    text: str
    is_cut: bool
    scores: dict[str, float | None]  # by reward


@dataclass(frozen=True)
class Probe(Keyed, keys="groups groups_with_signal temperature max_new_tokens answers"):
    groups: int
    groups_with_signal: int
    temperature: float
    max_new_tokens: int
    answers: list[SampledAnswer]  # one group after another

    @property
    def cut_answers(self) -> int:
        return sum(answer.is_cut for answer in self.answers)

    @property
    def is_nearly_all_cut(self) -> bool:
        return self.cut_answers >= _NEARLY_ALL * len(self.answers)

    def details(self) -> dict[str, Any]:
        """Returns it as the `details` of an `Evaluation`."""
        return self.to_json() | {"answers": [answer.to_json() for answer in self.answers]}

    @classmethod
    def from_details(cls, details: dict[str, Any]) -> Self:
        return cls.from_json(details | {"answers": list(map(SampledAnswer.from_json, details["answers"]))})
