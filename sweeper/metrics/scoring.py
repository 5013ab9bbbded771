"""Any metric of a spec: from answers to each example's score, and from those to the metric's."""

import dataclasses
import hashlib
import math
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sweeper.metrics import scorers
from sweeper.metrics.reasoning import answer_in
from sweeper.protocol.examples import Examples, Question
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.metrics import METRICS
from sweeper.spec.settings import Measure

Total = Callable[[Sequence[float]], float]


def _function(name: str) -> Any:
    return pkgutil.resolve_name(f"sweeper.metrics.{name}")


def total_of(kind: str | None) -> Total | None:
    """None for a metric that is its examples' mean."""
    return _function(name) if kind and (name := METRICS[kind].total) else None


def tallied(kind: str | None, rows: Any) -> Any:
    """The counts to be summed, where they are stored in a shorter form."""
    return _function(name)(np.array(rows)) if kind and (name := METRICS[kind].tally) else rows


def value_of(kind: str | None, rows: Sequence[Any]) -> float:
    """From what `Examples.rows` holds for the metric."""
    if total := total_of(kind):
        rows = tallied(kind, rows)
        return total(
            [math.fsum(column) if all(map(math.isfinite, column)) else math.nan for column in zip(*rows, strict=True)]
        )
    return math.fsum(rows) / len(rows)


def extracted(pattern: str, text: str) -> str | None:
    """The last match, or its first group that took part."""
    last = [None, *re.finditer(pattern, text)][-1]
    return last and next((group for group in last.groups() if group is not None), last[0])


def _built_in(measure: Measure, said: list[str | None], references: list[str]) -> list[Any]:
    """None stands for no answer, which scores 0 whatever the reference is."""
    assert measure.kind
    each = _function(str(METRICS[measure.kind].each))
    meant = references
    if measure.extract is not None:
        said = [None if text is None else extracted(measure.extract, text) for text in said]
        meant = [text if (part := extracted(measure.extract, text)) is None else part for text in references]
    rows = each([text or "" for text in said], meant)
    return [0.0 if text is None and isinstance(row, float) else row for text, row in zip(said, rows, strict=True)]


def fingerprint(measure: Measure, source: str = "") -> str:
    """Of all that a score depends on. `source` stands for a scorer's code, or for the tokens of a set."""
    function = measure.scorer and measure.scorer.rpartition(":")[2]
    return hashlib.sha256(repr([measure.kind, measure.extract, function, source]).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Scoring:
    questions: Sequence[Question]
    workdir: Path  # where scorers are looked for, and run
    alive: Callable[[], None] = lambda: None
    study_folder: Path | None = None  # remembers what scorers import once they are called
    is_try: bool = False  # on references, to find the fingerprints that the study goes on with

    def rows(self, name: str, measure: Measure, runs: Sequence[list[str]]) -> tuple[list[list[Any]], str]:
        """The examples' rows for each run of answers, and the metric's fingerprint as it now is."""
        references = [question.reference for question in self.questions]
        answers = [[answer_in(text, references[index]) for index, text in enumerate(run)] for run in runs]
        if measure.scorer is None:
            return [_built_in(measure, run, references[: len(run)]) for run in answers], fingerprint(measure)
        completions = [[text or "" for text in run] for run in answers]
        called = scorers.call(name, measure, self.workdir, self.questions, completions, self.alive)
        return called.scores, self._fingerprint_of(measure, called)

    def _fingerprint_of(self, measure: Measure, called: scorers.Called) -> str:
        at_import = fingerprint(measure, called.source)
        record = None
        if self.study_folder:  # one for each version of the scorer, since another may import other modules
            record = StudyFolder(self.study_folder).scorer_imports / at_import
        if late := called.late_imports.counted(self.workdir, record, self.is_try):
            return fingerprint(measure, repr([called.source, late]))
        return at_import


def with_rows(examples: Examples, name: str, measure: Measure, rows: list[Any] | None) -> Examples:
    """None takes the metric away."""
    scores: dict[str, Any] = examples.scores | {name: rows}
    counts: dict[str, Any] = examples.counts | {name: None}
    if rows and (total := total_of(measure.kind)):
        counts[name], scores[name] = rows, [total(row) for row in rows] if measure.needs == "answers" else None
    return dataclasses.replace(examples, scores=_present(scores), counts=_present(counts))


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
