"""Scores generated answers on rank 0, and hands the result to the other ranks."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.errors import ScorerChanged, ScorerFailed
from sweeper.metrics.scorers import subject_of
from sweeper.metrics.scoring import Scoring, has_scores, with_rows
from sweeper.protocol.examples import Examples, Question
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Request
from sweeper.spec.settings import Measure, Spec
from sweeper.training.ranks import Ranks

Rows = dict[str, list[Any]]  # by metric, what each answer adds to it


@dataclass(eq=False)
class AnswerScorer:
    measures: Mapping[str, Measure]
    questions: list[Question]
    request: Request
    folder: AttemptFolder
    ranks: Ranks
    pulse: Callable[[], None]
    scorings: int = 0

    def score(self, examples: Examples) -> Examples:
        """Returns the examples with their answers' scores. If a scorer fails, every rank raises its error."""
        self.scorings += 1
        done = self.folder.scored(self.scorings)
        result = None
        if self.ranks.is_first:
            result = self._rows_or_error(examples)
            done.touch()
        else:
            while not done.exists():  # a scorer may take minutes, which is too long for a collective
                time.sleep(0.01)
        result = self.ranks.gather_objects(result)[0]
        if isinstance(result, Exception):
            raise result
        for name, rows in result.items():
            examples = with_rows(examples, name, self.measures[name], rows)
        return examples

    def _rows_or_error(self, examples: Examples) -> Rows | ScorerFailed | ScorerChanged:
        spec = Spec.model_validate(self.request.spec)
        scoring = Scoring(self.questions, Path(self.request.workdir or "."), self.pulse, spec.folder)
        try:
            rows = {name: self._rows(scoring, name, examples) for name in self.measures}
        except (ScorerFailed, ScorerChanged) as error:
            return error
        ranking = spec.sweep.metric
        if rows.get(ranking) and not has_scores(rows[ranking]):
            return ScorerFailed(f"{ranking} is None for every held-out answer, so nothing can be ranked by it.")
        return rows

    def _rows(self, scoring: Scoring, name: str, examples: Examples) -> list[Any]:
        measure = self.measures[name]
        (rows,), fingerprint = scoring.rows(name, measure, [examples.answers], [examples.completions])
        stored_fingerprints = self.request.fingerprints or {}
        if stored_fingerprints.get(name, fingerprint) != fingerprint:
            what = subject_of(name, measure) if measure.function else f"The definition of metrics.{name}"
            raise ScorerChanged(f"{what} has changed since it gave the stored scores.")
        return rows
