"""Stored answers as every view shows them: side by side, a row for each question."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from sweeper.protocol.examples import Examples, Question
from sweeper.spec.metrics import Objective
from sweeper.store.records import TrialRecord
from sweeper.store.studies import StudyReader

Row = dict[str, Any]  # as `samples --json` prints it: prompt, reference, untuned, and by trial: outputs and scores
_COMPARED = 300  # characters; the comparison's cost grows with their square


@dataclass(frozen=True)
class _Column:
    """One trial's answers, with what is needed to look up the scores of each."""

    examples: Examples
    questions: list[Question]  # as its own variant asks them
    targets: list[int]  # how many tokens each eval example's loss is summed over

    def scores(self, index: int, per_example: Collection[str]) -> dict[str, float]:
        """Returns one answer's scores. The metrics in `per_example` have one for each eval example, not each answer."""
        if index >= len(self.examples.answers):
            return {}
        row = self.questions[index].row
        scores = {}
        for metric, values in self.examples.scores.items():
            place = row if metric in per_example else index
            if place < len(values) and values[place] is not None:
                scores[metric] = values[place]
        if self.targets and self.targets[row]:
            scores["eval_loss"] = self.examples.losses[row] / self.targets[row]
        return scores


def examples_of(reader: StudyReader, trial: TrialRecord) -> Examples:
    """Returns the results of the evaluation that gave the trial its score, or else of its latest."""
    progress = trial.selected_at
    if progress is None and trial.history:
        progress = trial.history[-1].progress
    return reader.examples(trial.number, progress)


def side_by_side(reader: StudyReader, trials: Sequence[TrialRecord]) -> list[Row]:
    """Returns the questions that any trial has answered, as the first's variant asks them. A missing answer is None."""
    columns = {}
    for trial in trials:
        columns[str(trial.number)] = _Column(
            examples=examples_of(reader, trial),
            questions=reader.questions(trial.variant),
            targets=reader.eval_set(trial.variant).targets,
        )
    answered = max(len(column.examples.answers) for column in columns.values())
    questions = reader.questions(trials[0].variant)[:answered]
    untuned = reader.untuned(trials[0].variant)
    per_example = reader.study.spec.measures_of("outputs")
    rows = []
    for index, question in enumerate(questions):
        row: Row = {
            "prompt": question.prompt,
            "reference": question.reference,
            "untuned": _answer(untuned, index),
            "outputs": {number: _answer(column.examples, index) for number, column in columns.items()},
            "scores": {number: column.scores(index, per_example) for number, column in columns.items()},
        }
        if question.other_references:
            row["other_references"] = question.other_references
        rows.append(row)
    return rows


def _answer(examples: Examples, index: int) -> str | None:
    return examples.answers[index] if index < len(examples.answers) else None


def worst_first(rows: Sequence[Row], objective: Objective, number: int) -> list[Row]:
    """Sorts the rows that a trial has answered by the objective's score, and then by the reference's loss."""
    answered = (row for row in rows if row["outputs"][str(number)] is not None)
    return sorted(answered, key=lambda row: objective.rank(row["scores"][str(number)]), reverse=True)


def most_changed_first(reader: StudyReader, trial: TrialRecord) -> list[Row]:
    """Returns one trial's answers, as `output` and `scores`, sorted by how unlike the untuned model's they are."""
    number = str(trial.number)
    rows = side_by_side(reader, [trial])
    for row in rows:
        row["output"] = row.pop("outputs")[number]
        row["scores"] = row["scores"][number]
    return sorted(rows, key=_similarity_to_untuned)


def _similarity_to_untuned(row: Row) -> float:
    untuned = row["untuned"] or ""
    return SequenceMatcher(a=untuned[:_COMPARED], b=row["output"][:_COMPARED], autojunk=False).ratio()
