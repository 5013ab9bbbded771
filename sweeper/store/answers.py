"""Stored answers as every view shows them: side by side, a row for each question."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from sweeper.protocol.examples import Examples
from sweeper.spec.metrics import Objective
from sweeper.store.records import TrialRecord
from sweeper.store.studies import StudyReader

Row = dict[str, Any]  # prompt, reference, untuned, and by trial number: outputs and scores
_COMPARED = 300  # characters; the comparison's cost grows with their square


@dataclass(frozen=True)
class Confusion:
    labels: list[str]
    counts: Counter[tuple[int, int]]  # by the numbers of the label and of the prediction

    def shown(self, most: int) -> list[int]:
        """The labels' numbers. Of too many, those in most mistakes."""
        mistakes = Counter(each for pair in self.counts.elements() if pair[0] != pair[1] for each in pair)
        return sorted(sorted(range(len(self.labels)), key=lambda number: -mistakes[number])[:most])

    def commonest_mistakes(self, most: int) -> list[tuple[str, str, int]]:
        wrong = ((label, said, count) for (label, said), count in self.counts.most_common() if label != said)
        return [(self.labels[label], self.labels[said], count) for label, said, count in wrong][:most]


def examples_of(reader: StudyReader, trial: TrialRecord) -> Examples:
    """At the evaluation that gave its score, or else at its latest."""
    latest = trial.history[-1].progress if trial.history else None
    return reader.examples(trial.number, latest if trial.selected_at is None else trial.selected_at)


def side_by_side(reader: StudyReader, trials: Sequence[TrialRecord]) -> list[Row]:
    """The questions that any of `trials` has answered, as the first's variant asks them. A missing one is None."""
    targets = {str(trial.number): reader.eval_set(trial.variant).targets for trial in trials}
    asked = {str(trial.number): reader.questions(trial.variant) for trial in trials}
    questions = reader.questions(trials[0].variant)
    untuned = reader.untuned(trials[0].variant)
    found = {str(trial.number): examples_of(reader, trial) for trial in trials}
    rows, of_examples = [], reader.study.spec.measures_of("outputs")
    for index, question in enumerate(questions[: max(len(each.answers) for each in found.values())]):
        scores: dict[str, dict[str, float]] = {number: {} for number in found}
        for number, each in found.items():
            if index < len(each.answers):
                row = asked[number][index].row
                places = ((name, own, row if name in of_examples else index) for name, own in each.scores.items())
                scores[number] = {name: own[place] for name, own, place in places if place < len(own)}
                scores[number] |= {"eval_loss": each.losses[row] / counts[row]} if (counts := targets[number]) else {}
        outputs = {number: _answer(each, index) for number, each in found.items()}
        texts = {"prompt": question.prompt, "reference": question.reference, "untuned": _answer(untuned, index)}
        rows.append(texts | {"outputs": outputs, "scores": scores})
    return rows


def _answer(examples: Examples, index: int) -> str | None:
    return examples.answers[index] if index < len(examples.answers) else None


def confusion(reader: StudyReader, trial: TrialRecord) -> Confusion | None:
    """Of a classifier, on the whole eval set."""
    names = reader.untuned(trial.variant).labels
    found = examples_of(reader, trial).counts.get("macro_f1", ()) if names else ()
    return Confusion(names, Counter((int(label), int(said)) for label, said in found)) if found else None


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
