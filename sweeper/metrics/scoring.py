"""Computes any metric of a spec: from answers to each example's score, and from those to the metric's."""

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
from sweeper.spec.metrics import LOSS_METRICS, METRICS
from sweeper.spec.settings import Measure

Total = Callable[[Sequence[float]], float]  # takes the examples' counts, summed, and returns the score


def _function(name: str) -> Any:
    """Imports a function that `METRICS` names as `module:name`. A study thus loads only the libraries that it uses."""
    return pkgutil.resolve_name(f"sweeper.metrics.{name}")


def total_of(kind: str | None) -> Total | None:
    """Returns the function that scores a metric's summed counts, or None if the metric is its examples' mean."""
    if not kind:
        return None
    name = METRICS[kind].total
    if name is None:
        return None
    return _function(name)


def tallied(kind: str | None, rows: Any) -> Any:
    """Returns the counts to be summed. They are the rows themselves, unless those are stored in a shorter form."""
    if not kind:
        return rows
    name = METRICS[kind].tally
    if name is None:
        return rows
    return _function(name)(np.array(rows))


def value_of(kind: str | None, rows: Sequence[Any]) -> float:
    """Returns a metric's score from what `Examples.rows` holds for it."""
    total = total_of(kind)
    if total is None:
        return math.fsum(rows) / len(rows)
    sums = []
    for column in zip(*tallied(kind, rows), strict=True):
        if all(map(math.isfinite, column)):
            sums.append(math.fsum(column))
        else:
            sums.append(math.nan)
    return total(sums)


def scores_from(
    examples: Examples, targets: Sequence[int], measures: Mapping[str, Measure], has_head: bool
) -> dict[str, float]:
    """Returns every score that the examples have rows for. `targets` are what their losses are summed over."""
    # All losses are summed over all targets. A mean of batch means would move with the batch size.
    losses = [[loss, count] for loss, count in zip(examples.losses, targets, strict=True)]
    scores = {name: value_of(name, losses) for name in (["eval_loss"] if has_head else LOSS_METRICS)}
    for name, measure in measures.items():
        if rows := examples.rows(name):
            scores[name] = value_of(measure.kind, rows)
    return scores


def extracted(pattern: str, text: str) -> str | None:
    """Returns the pattern's last match in the text, or that match's first group that took part."""
    matches = list(re.finditer(pattern, text))
    if not matches:
        return None
    last = matches[-1]
    for group in last.groups():
        if group is not None:
            return group
    return last[0]


def _built_in_rows(measure: Measure, answers: list[str | None], references: list[str]) -> list[Any]:
    """Returns each answer's score or counts. None stands for no answer, which scores 0 whatever the reference is."""
    assert measure.kind
    score_answers = _function(str(METRICS[measure.kind].per_example))
    if measure.extract is not None:
        answers = _extracted_answers(measure.extract, answers)
        references = _extracted_references(measure.extract, references)
    rows = list(score_answers([answer or "" for answer in answers], references))
    for index, answer in enumerate(answers):
        if answer is None and isinstance(rows[index], float):
            rows[index] = 0.0
    return rows


def _extracted_answers(pattern: str, answers: list[str | None]) -> list[str | None]:
    """Returns each answer's match. An answer without one counts as no answer."""
    return [None if answer is None else extracted(pattern, answer) for answer in answers]


def _extracted_references(pattern: str, references: list[str]) -> list[str]:
    """Returns each reference's match. A reference without one is taken whole."""
    parts = []
    for reference in references:
        part = extracted(pattern, reference)
        parts.append(reference if part is None else part)
    return parts


def fingerprint(measure: Measure, source: str = "") -> str:
    """Returns a digest of all that a score depends on. `source` stands for a scorer's code, or for a set's tokens."""
    function_name = None
    if measure.scorer is not None:
        function_name = measure.scorer.rpartition(":")[2]
    inputs = repr([measure.kind, measure.extract, function_name, source])
    return hashlib.sha256(inputs.encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Scores answers to a fixed list of questions, by a built-in metric or by a user's scorer."""

    questions: Sequence[Question]
    workdir: Path  # where scorers are looked for, and run
    alive: Callable[[], None] = lambda: None  # is called while a scorer runs
    study_folder: Path | None = None  # remembers what scorers import once they are called
    is_try: bool = False  # The answers are the references, to find the fingerprints that the study goes on with.

    def rows(self, name: str, measure: Measure, runs: Sequence[list[str]]) -> tuple[list[list[Any]], str]:
        """Returns the examples' rows for each run of answers, and the metric's fingerprint as it now is."""
        references = [question.reference for question in self.questions]
        answer_runs = [_without_open_reasoning(run, references) for run in runs]
        if measure.scorer is None:
            rows = [_built_in_rows(measure, answers, references[: len(answers)]) for answers in answer_runs]
            return rows, fingerprint(measure)
        completion_runs = []
        for answers in answer_runs:
            completion_runs.append([answer or "" for answer in answers])
        result = scorers.call(name, measure, self.workdir, self.questions, completion_runs, self.alive)
        return result.scores, self._fingerprint_of(measure, result)

    def _fingerprint_of(self, measure: Measure, result: scorers.CallResult) -> str:
        at_import = fingerprint(measure, result.source)
        record = None
        if self.study_folder:  # one for each version of the scorer, since another may import other modules
            record = StudyFolder(self.study_folder).scorer_imports / at_import
        late_imports = result.late_imports.counted(self.workdir, record, self.is_try)
        if not late_imports:
            return at_import
        return fingerprint(measure, repr([result.source, late_imports]))


def _without_open_reasoning(texts: list[str], references: list[str]) -> list[str | None]:
    return [answer_in(text, references[index]) for index, text in enumerate(texts)]


def with_rows(examples: Examples, name: str, measure: Measure, rows: list[Any] | None) -> Examples:
    """Returns the examples with these rows for one metric, or without that metric if `rows` is None."""
    scores: list[Any] | None = rows
    counts = None
    if rows and (total := total_of(measure.kind)):
        counts = rows
        scores = [total(row) for row in rows] if measure.needs == "answers" else None
    return dataclasses.replace(
        examples,
        scores=_without_none({**examples.scores, name: scores}),
        counts=_without_none({**examples.counts, name: counts}),
    )


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
