"""Scores generated answers on rank 0, and hands the result to the other ranks."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.errors import ScorerChanged, ScorerFailed
from sweeper.metrics.scoring import Scoring, with_rows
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
            result = self._rows_or_error(examples.answers)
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

    def _rows_or_error(self, answers: list[str]) -> Rows | ScorerFailed | ScorerChanged:
        try:
            return {name: self._rows(name, answers) for name in self.measures}
        except (ScorerFailed, ScorerChanged) as error:
            return error

    def _rows(self, name: str, answers: list[str]) -> list[Any]:
        measure = self.measures[name]
        study_folder = Spec.model_validate(self.request.spec).folder
        scoring = Scoring(self.questions, Path(self.request.workdir or "."), self.pulse, study_folder)
        (rows,), fingerprint = scoring.rows(name, measure, [answers])
        stored_fingerprints = self.request.fingerprints or {}
        if stored_fingerprints.get(name, fingerprint) != fingerprint:
            what = f"The scorer {measure.scorer}" if measure.scorer else "The definition"
            raise ScorerChanged(f"{what} of metrics.{name} has changed since it gave the stored scores.")
        return rows
