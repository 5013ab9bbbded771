"""Marks stored answers whose reasoning never closed. Format 1 scored such reasoning as if it were the answer."""

import json
from typing import Any

from sqlalchemy import Connection, select, update

from sweeper.metrics import reasoning
from sweeper.store import schema
from sweeper.store.records import StudyRecord, TrialRecord, VariantRecord

Body = dict[str, Any]

_OUTDATED = "format 1"  # equals no fingerprint, so the answers are scored again before the study goes on


def migrate(connection: Connection) -> None:
    """Has each study with such answers scored again. The studies' and trials' rows must be in format 2 already."""
    studies = [StudyRecord.loads(body) for body in connection.scalars(select(schema.studies.c.body)).all()]
    for study in studies:
        if study.parent is not None:
            continue
        family = [study.uid, *(child.uid for child in studies if child.parent == study.uid)]
        changed_counts = [_mark_answers(connection, study, uid) for uid in family]
        if any(changed_counts):
            study.scored_with |= dict.fromkeys(study.spec.measures_of("answers"), _OUTDATED)
            row = update(schema.studies).where(schema.studies.c.uid == study.uid)
            connection.execute(row.values(body=study.dumps()))


def _mark_answers(connection: Connection, study: StudyRecord, uid: str) -> int:
    """Goes through `study` or its child, as `uid` says. Returns how many answers would now score otherwise."""
    points = schema.points
    variants = _variants_by_number(connection, study, uid)
    distinct = {variant.key: variant for variant in variants.values()}
    questions = {key: _questions(connection, variant) for key, variant in distinct.items()}
    count = 0
    for number, variant in variants.items():
        of_trial = (points.c.study == uid, points.c.number == number)
        query = select(points.c.sequence, points.c.example_losses).where(*of_trial)
        for sequence, text in connection.execute(query.where(points.c.example_losses.is_not(None))).all():
            examples = json.loads(text)
            if _add_openers(examples, questions[variant.key]):
                row = update(points).where(*of_trial, points.c.sequence == sequence)
                connection.execute(row.values(example_losses=json.dumps(examples)))
            count += _count_with_reasoning(examples, questions[variant.key])
    return count


def _variants_by_number(connection: Connection, study: StudyRecord, uid: str) -> dict[int, VariantRecord]:
    """Returns the variant of each trial and untuned model, by the number under which its points are stored."""
    variants = {variant.baseline_number: variant for variant in study.variants}
    for body in connection.scalars(select(schema.trials.c.body).where(schema.trials.c.study == uid)).all():
        trial = TrialRecord.loads(body)
        variants[trial.number] = study.variant(trial.variant)
    return variants


def _count_with_reasoning(examples: Body, questions: list[Body]) -> int:
    pairs = zip(examples.get("answers", ()), questions, strict=False)
    return sum(reasoning.answer_in(answer, question["reference"]) != answer for answer, question in pairs)


def _questions(connection: Connection, variant: VariantRecord) -> list[Body]:
    points = schema.points
    of_variant = (points.c.study == variant.study.uid, points.c.number == variant.questions_number)
    query = select(points.c.body).where(*of_variant)
    return [json.loads(body) for body in connection.scalars(query.order_by(points.c.sequence))]


def _add_openers(examples: Body, questions: list[Body]) -> bool:
    """Puts the opener before each answer that is unclosed reasoning, and returns whether there was any.

    Where the prompt opened the reasoning, format 1 kept only what followed the closer, or all if none came.
    An answer that was cut off is taken for reasoning, unless it begins with the white space that follows a closer.
    """
    has_changed = False
    for index in examples.get("cut", ()):
        if index >= len(questions):
            continue
        block = reasoning.opened_by(questions[index]["prompt"])
        if not block:
            continue
        answer = examples["answers"][index]
        reference = questions[index]["reference"]
        space = reference.removesuffix(reference.lstrip())
        if block.closer not in answer and not (space and answer.startswith(space)):
            examples["answers"][index] = block.opener + answer
            has_changed = True
    return has_changed
