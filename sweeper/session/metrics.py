"""Readies a study's metrics, and tries each before anything trains."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from sweeper import migrations
from sweeper.data.loss_sets import LossSet
from sweeper.data.notes import describe
from sweeper.data.prepared import Prepared
from sweeper.data.questions import reference_lengths
from sweeper.driver.kinds import ReadyVariant
from sweeper.errors import InputError, ScorerFailed
from sweeper.metrics.scoring import Scoring, extracted, fingerprint
from sweeper.models.model_files import ModelFiles
from sweeper.protocol.examples import Question
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.settings import Spec
from sweeper.store.records import VariantRecord
from sweeper.wording import Say

TRIED_ON = 4


def with_data(
    variant: ReadyVariant, files: ModelFiles, stored: VariantRecord | None, trust_data: bool, say: Say
) -> ReadyVariant:
    """Adds the questions, and the tokens of each `loss` metric's set."""
    spec = variant.spec
    prepared = Prepared(variant.data_path)
    sets = {}
    for name, measure in spec.measures_of("data").items():
        own = _stored_set(spec, stored, name)
        before = stored.spec.metrics.get(name) if stored else None
        if not (own and trust_data and before and before.data == measure.data):
            loss_set = LossSet(spec, files, name, prepared if spec.built_in()[0].adapter else None)
            if own and stored:
                migrations.recover_origin(own, loss_set.inputs, stored.spec)
            own = loss_set.prepare(own)
        for note in own.summary()["notes"]:
            say(describe(note).replace("data.eval:", f"metrics.{name}.data:", 1))
        sets[name] = own.path
    questions = prepared.questions("eval", spec.most_answers)
    limit = spec.sweep.generation.max_new_tokens
    if limit != "auto" and spec.measures_of("answers"):
        needed = reference_lengths(prepared.split("eval"), questions)
        if (count := sum(length > limit for length in needed)) > len(needed) / 10:
            say(
                f"{count} of {len(needed)} references are longer than sweep.generation.max_new_tokens ({limit}), so "
                f"such answers will be cut off. The longest has {max(needed)} tokens."
            )
    return dataclasses.replace(variant, questions=questions, loss_sets=sets)


def _stored_set(spec: Spec, stored: VariantRecord | None, name: str) -> Prepared | None:
    if stored is None or name not in stored.loss_sets:
        return None
    own = Prepared(StudyFolder(spec.folder).data / stored.loss_sets[name])
    return own if own.is_whole() else None


def tried(
    spec: Spec, workdir: Path, questions: Sequence[Question], sets: Mapping[str, Path], say: Say
) -> dict[str, str]:
    """Each metric's fingerprint. A scorer is tried on a few references, or without questions, only loaded."""
    found = {name: fingerprint(spec.measures[name], Prepared(path).summary()["digest"]) for name, path in sets.items()}
    references = [question.reference for question in questions]
    scoring = Scoring(questions, workdir, study_folder=spec.folder, is_try=True)
    for name, measure in spec.measures_of("answers").items():
        if measure.extract and references:
            _check_pattern(name, measure.extract, references, say)
        try:
            runs = [references[:TRIED_ON]] if references and measure.scorer else []
            found[name] = scoring.rows(name, measure, runs)[1]
        except ScorerFailed as error:
            raise InputError(str(error)) from None
    return found


def _check_pattern(name: str, pattern: str, references: list[str], say: Say) -> None:
    missed = [text for text in references if extracted(pattern, text) is None]
    if len(missed) == len(references):
        raise InputError(
            f"metrics.{name}.extract matches none of the references, such as {missed[0][-80:]!r}. It is applied to "
            "answers and references alike. In YAML, write it in single quotes."
        )
    if missed:
        say(f"metrics.{name}.extract does not match {len(missed)} of {len(references)} references, which count whole.")
