"""Computes any metric of a spec: from answers to each example's score, and from those to the metric's."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sweeper.metrics import built_in, scorers
from sweeper.metrics.reasoning import answer_in
from sweeper.protocol.examples import Completion, Examples, Question
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.metrics import LOSS_METRICS, METRICS
from sweeper.spec.settings import Measure, RewardPart

Total = Callable[[Sequence[float]], float]  # takes the examples' counts, summed, and returns the score
Result = tuple[list[list[Any]], str]  # the examples' rows for each run of answers, and the metric's fingerprint


def total_of(kind: str | None) -> Total | None:
    """Returns the function that scores a metric's summed counts, or None if the metric is its examples' mean."""
    if not kind:
        return None
    name = METRICS[kind].total
    if name is None:
        return None
    return built_in.function_named(name)


def tallied(kind: str | None, models: Sequence[Any]) -> Any:
    """Returns each model's counts to be summed. They are its rows, unless those are stored in another form."""
    if not kind:
        return models
    name = METRICS[kind].tally
    if name is None:
        return models
    return built_in.function_named(name)(models)


def has_scores(rows: Sequence[Any] | None) -> bool:
    """Tells whether a score follows from these rows. A reward function may have passed over every answer."""
    return any(row is not None for row in rows or ())


def value_of(kind: str | None, rows: Sequence[Any]) -> float:
    """Returns a metric's score from what `Examples.rows` holds for it."""
    total = total_of(kind)
    if total is None:
        scores = [score for score in rows if score is not None]
        return math.fsum(scores) / len(scores)
    sums = []
    for column in zip(*tallied(kind, [rows])[0], strict=True):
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
    scores = {}
    if any(targets):  # the rows of `grpo` need have no references
        scores = {name: value_of(name, losses) for name in (["eval_loss"] if has_head else LOSS_METRICS)}
    for name, measure in measures.items():
        rows = examples.rows(name) or []
        if has_scores(rows):
            scores[name] = value_of(measure.kind, rows)
    return scores


def answer_scores(measure: Measure, rows: list[Any]) -> list[float | None]:
    """Returns each answer's own score. Under a metric of the whole corpus, that is of a corpus of one."""
    total = total_of(measure.kind)
    if total is None:
        return rows
    return [total(row) for row in rows]


def weighted_sums(parts: Mapping[str, RewardPart], scores: Mapping[str, Sequence[float | None]]) -> list[float | None]:
    """Returns each answer's reward. As in TRL, a None adds nothing, and an answer that has only those has no reward."""
    sums: list[float | None] = []
    for of_answer in zip(*(scores[name] for name in parts), strict=True):
        terms = [
            part.weight * score for part, score in zip(parts.values(), of_answer, strict=True) if score is not None
        ]
        sums.append(math.fsum(terms) if terms else None)
    return sums


def input_of(measure: Measure, questions: Sequence[Question], answers: list[str], completions: list[Completion]) -> Any:
    """Returns the answers as this metric takes them. Reasoning that never closes is no answer, except to TRL's."""
    if measure.reward:
        return completions[: len(answers)]
    closed = [answer_in(text, questions[index].reference) for index, text in enumerate(answers)]
    if measure.scorer:
        return [answer or "" for answer in closed]
    return closed


def fingerprint(measure: Measure, source: str = "") -> str:
    """Returns a digest of all that a score depends on. `source` stands for a scorer's code, or for a set's tokens."""
    function_name = None
    if measure.scorer is not None:
        function_name = measure.scorer.rpartition(":")[2]
    if measure.reward is not None:  # the same function would be given other answers as a scorer
        function_name = f"reward {measure.reward.rpartition(':')[2]}"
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

    # By name, the last runs and their result. The rewards' sum then calls no function a second time.
    _latest: dict[str, tuple[Measure, Sequence[list[str]], Result]] = dataclasses.field(default_factory=dict)

    def rows(
        self, name: str, measure: Measure, runs: Sequence[list[str]], completions: Sequence[list[Completion]] = ()
    ) -> Result:
        """Returns the examples' rows for each run of answers, and the metric's fingerprint as it now is.

        A reward function takes each run's `completions` in place of its answers.
        """
        if measure.parts:
            return self._summed(measure.parts, runs, completions)
        if name in self._latest:
            latest_measure, latest_runs, (rows, known_fingerprint) = self._latest[name]
            if fingerprint(latest_measure) == fingerprint(measure) and (not runs or latest_runs == runs):
                return rows[: len(runs)], known_fingerprint
        by_run = zip(runs, completions or [[] for _ in runs], strict=True)
        result = self._computed(name, measure, [input_of(measure, self.questions, *run) for run in by_run])
        self._latest[name] = (measure, runs, result)
        return result

    def _computed(self, name: str, measure: Measure, runs: list[Any]) -> Result:
        if measure.function:
            result = scorers.call(name, measure, self.workdir, self.questions, runs, self.alive)
            return result.scores, self._fingerprint_of(measure, result)
        kind = str(measure.kind)
        if runs and METRICS[kind].runs_apart:
            rows = scorers.call(name, measure, self.workdir, self.questions, runs, self.alive).scores
        else:
            references = [question.references for question in self.questions]
            rows = [built_in.rows_of(kind, measure.extract, run, references[: len(run)]) for run in runs]
        return rows, fingerprint(measure)

    def _summed(
        self, parts: Mapping[str, RewardPart], runs: Sequence[list[str]], completions: Sequence[list[Completion]]
    ) -> Result:
        by_run: list[dict[str, list[float | None]]] = [{} for _ in runs]
        sources = []
        for name, part in parts.items():
            rows_by_run, part_fingerprint = self.rows(name, part.measure, runs, completions)
            sources.append((part_fingerprint, part.weight))
            for scores, rows in zip(by_run, rows_by_run, strict=True):
                scores[name] = answer_scores(part.measure, rows)
        return [weighted_sums(parts, scores) for scores in by_run], fingerprint(Measure(), repr(sorted(sources)))

    def _fingerprint_of(self, measure: Measure, result: scorers.CallResult) -> str:
        at_import = fingerprint(measure, result.source)
        record = None
        if self.study_folder:  # one for each version of the scorer, since another may import other modules
            record = StudyFolder(self.study_folder).scorer_imports / at_import
        late_imports = result.late_imports.counted(self.workdir, record, self.is_try)
        if not late_imports:
            return at_import
        return fingerprint(measure, repr([result.source, late_imports]))


def with_rows(examples: Examples, name: str, measure: Measure, rows: list[Any] | None) -> Examples:
    """Returns the examples with these rows for one metric, or without that metric if `rows` is None."""
    scores: list[Any] | None = rows
    counts = None
    if rows and total_of(measure.kind):
        counts = rows
        scores = answer_scores(measure, rows) if measure.needs == "answers" else None
    return dataclasses.replace(
        examples,
        scores=_without_none({**examples.scores, name: scores}),
        counts=_without_none({**examples.counts, name: counts}),
    )


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
