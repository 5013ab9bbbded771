"""Stored answers as every view shows them: side by side, a row for each question."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

from sweeper.protocol.examples import Examples
from sweeper.spec.metrics import Objective
from sweeper.store.records import TrialRecord
from sweeper.store.schema import BASELINE
from sweeper.store.studies import StudyReader

Row = dict[str, Any]  # prompt, reference, untuned, and by trial number: outputs and scores
_COMPARED = 300  # characters; the comparison's cost grows with their square


def examples_of(reader: StudyReader, trial: TrialRecord) -> Examples:
    """At the evaluation that gave its score, or else at its latest."""
    latest = trial.history[-1]["progress"] if trial.history else None
    return reader.examples(trial.number, latest if trial.selected_at is None else trial.selected_at)


def side_by_side(reader: StudyReader, trials: Sequence[TrialRecord]) -> list[Row]:
    """The questions that any of `trials` has answered. A missing answer is None."""
    untuned, found = reader.examples(BASELINE, 0.0), {str(trial.number): examples_of(reader, trial) for trial in trials}
    targets = next(iter(reader.curve(BASELINE)), {}).get("targets")
    rows = []
    for index, question in enumerate(reader.questions()[: max(len(each.answers) for each in found.values())]):
        scores = {
            number: {name: own[index] for name, own in each.scores.items() if index < len(own)}
            | ({"eval_loss": each.losses[question.row] / targets[question.row]} if targets and each.answers else {})
            for number, each in found.items()
        }
        outputs = {number: _answer(each, index) for number, each in found.items()}
        texts = {"prompt": question.prompt, "reference": question.reference, "untuned": _answer(untuned, index)}
        rows.append(texts | {"outputs": outputs, "scores": scores})
    return rows


def _answer(examples: Examples, index: int) -> str | None:
    return examples.answers[index] if index < len(examples.answers) else None


def worst_first(rows: Sequence[Row], objective: Objective, number: int) -> list[Row]:
    """By the objective's score for that answer, and then by the reference's loss."""
    answered = (row for row in rows if row["outputs"][str(number)] is not None)
    return sorted(answered, key=lambda row: objective.rank(row["scores"][str(number)]), reverse=True)


def most_changed_first(reader: StudyReader, trial: TrialRecord) -> list[Row]:
    """One trial's answers, as `output` and `scores`, by how unlike the untuned model's they are."""

    def likeness(row: Row) -> float:
        return SequenceMatcher(None, (row["untuned"] or "")[:_COMPARED], row["output"][:_COMPARED], False).ratio()

    key, rows = str(trial.number), side_by_side(reader, [trial])
    for row in rows:
        row["output"], row["scores"] = row.pop("outputs")[key], row["scores"][key]
    return sorted(rows, key=likeness)
