"""Chooses the examples on which a GGUF file is checked, and finds what the weights scored on them before."""

from dataclasses import dataclass

import numpy as np

from sweeper.data.prepared import Prepared
from sweeper.data.questions import asking_order, most_new_tokens, reference_lengths
from sweeper.data.tokens.token_files import Split
from sweeper.exporting.choice import Choice
from sweeper.metrics.scoring import scores_from, with_rows
from sweeper.protocol.examples import Examples, Question, Scored
from sweeper.spec.settings import Spec

# The server takes a step for each token, and may have only a CPU.
_MOST_TARGETS = 5_000
_MOST_ANSWER_TOKENS = 20_000


@dataclass(frozen=True, kw_only=True)
class Sample:
    spec: Spec
    split: Split
    rows: list[int]  # the examples whose losses are computed
    questions: list[Question]  # the first so many of those that the weights have answered
    most_new_tokens: int
    tuned_on_split: Examples
    untuned_on_split: Examples

    @classmethod
    def of(cls, choice: Choice, prepared: Prepared) -> "Sample":
        """Takes it from the eval set. A final model has trained on that, so it is checked on the test set."""
        spec = choice.variant.spec
        if choice.final and choice.final.test:
            split = prepared.split("test")
            tuned = choice.final.test.final.examples
            untuned = choice.final.test.untuned.examples
        else:
            split = prepared.split("eval")
            tuned = choice.scored.examples
            with choice.store.read() as reader:
                untuned = reader.untuned(choice.variant.key)
        order = asking_order(len(split), spec.seed)
        answered = prepared.questions(split.name, len(tuned.answers))
        lengths = [len(completion["ids"]) for completion in tuned.completions] or reference_lengths(split, answered)
        return cls(
            spec=spec,
            split=split,
            rows=order[: _count_within(split.targets[order].tolist(), _MOST_TARGETS)],
            questions=answered[: _count_within(lengths, _MOST_ANSWER_TOKENS)],
            most_new_tokens=most_new_tokens(spec.sweep.generation.max_new_tokens, split, answered),
            tuned_on_split=tuned,
            untuned_on_split=untuned,
        )

    @property
    def targets(self) -> list[int]:
        return list(self.split.targets[self.rows].tolist())

    def scored(self, examples: Examples) -> Scored:
        """Returns the scores of a model's results on the sample."""
        return Scored(scores_from(examples, self.targets, self.spec.measures, has_head=False), examples)

    def tuned(self) -> Scored:
        return self.scored(self._part_of(self.tuned_on_split))

    def untuned_scores(self) -> dict[str, float]:
        if not self.untuned_on_split.losses:  # a kill kept it from being measured
            return {}
        return self.scored(self._part_of(self.untuned_on_split)).scores

    def _part_of(self, whole: Examples) -> Examples:
        """Returns those of a model's results on the whole split that are of the sample."""
        count = len(self.questions)
        part = Examples(
            losses=[whole.losses[row] for row in self.rows],
            answers=whole.answers[:count],
            cut=[index for index in whole.cut if index < count],
        )
        for name, measure in self.spec.measures.items():
            rows = whole.rows(name)
            if rows and measure.needs == "answers":
                part = with_rows(part, name, measure, rows[:count])
            elif rows and measure.needs == "outputs":
                part = with_rows(part, name, measure, [rows[row] for row in self.rows])
        return part


def _count_within(lengths: list[int], most_tokens: int) -> int:
    """Returns how many of the first lengths it takes to reach so many tokens."""
    return int(np.searchsorted(np.cumsum(lengths), most_tokens)) + 1
