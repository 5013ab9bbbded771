"""Readies a study's metrics, and tries each before anything trains."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from sweeper import migrations
from sweeper.data.loss_sets import LossSet
from sweeper.data.prepared import Prepared
from sweeper.data.questions import reference_lengths
from sweeper.driver.kinds import ReadyVariant
from sweeper.errors import InputError, ScorerFailed
from sweeper.metrics.built_in import extracted
from sweeper.metrics.scoring import Scoring, fingerprint
from sweeper.models.model_files import ModelFiles
from sweeper.protocol.examples import Question
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.metrics import METRICS
from sweeper.spec.settings import Measure, Spec
from sweeper.store.records import VariantRecord
from sweeper.wording import Say

TRIED_ON = 4


def with_data(
    variant: ReadyVariant, files: ModelFiles, stored: VariantRecord | None, trust_data: bool, say: Say
) -> ReadyVariant:
    """Returns the variant with its questions, and the tokens of each `loss` metric's set."""
    spec = variant.spec
    prepared = Prepared(variant.data_path)
    loss_sets = {}
    for name in spec.measures_of("data"):
        tokens = _loss_set_tokens(variant, name, files, stored, trust_data)
        for note in tokens.read_loss_set_summary().notes:
            say(note.describe(f"metrics.{name}.data"))
        loss_sets[name] = tokens.path
    questions = prepared.questions("eval", spec.most_answers)
    _warn_of_long_references(spec, prepared, questions, say)
    return dataclasses.replace(variant, questions=questions, loss_sets=loss_sets)


def _loss_set_tokens(
    variant: ReadyVariant, name: str, files: ModelFiles, stored: VariantRecord | None, trust_data: bool
) -> Prepared:
    spec = variant.spec
    kept = _stored_set(spec, stored, name)
    if kept and stored and trust_data:
        before = stored.spec.metrics.get(name)
        if before and before.data == spec.measures[name].data:
            return kept
    model, _ = spec.built_in()
    chained = Prepared(variant.data_path) if model.adapter else None
    loss_set = LossSet(spec, files, name, chained)
    if kept and stored:
        migrations.recover_origin(kept, loss_set.inputs, stored.spec)
    return loss_set.prepare(kept)


def _warn_of_long_references(spec: Spec, prepared: Prepared, questions: list[Question], say: Say) -> None:
    limit = spec.sweep.generation.max_new_tokens
    if limit == "auto" or not spec.measures_of("answers"):
        return
    needed = reference_lengths(prepared.split("eval"), questions)
    count = sum(length > limit for length in needed)
    if count > len(needed) / 10:
        say(
            f"{count} of {len(needed)} references are longer than sweep.generation.max_new_tokens ({limit}), so "
            f"such answers will be cut off. The longest has {max(needed)} tokens."
        )


def _stored_set(spec: Spec, stored: VariantRecord | None, name: str) -> Prepared | None:
    if stored is None or name not in stored.loss_sets:
        return None
    tokens = Prepared(StudyFolder(spec.folder).data / stored.loss_sets[name])
    return tokens if tokens.is_whole() else None


def try_metrics(
    spec: Spec, workdir: Path, say: Say, *, questions: Sequence[Question], loss_sets: Mapping[str, Path]
) -> dict[str, str]:
    """Returns each metric's fingerprint. A scorer is tried on a few references, or without questions, only loaded."""
    fingerprints = {}
    for name, path in loss_sets.items():
        fingerprints[name] = fingerprint(spec.measures[name], Prepared(path).read_loss_set_summary().digest)
    references = [question.reference for question in questions]
    scoring = Scoring(questions, workdir, study_folder=spec.folder, is_try=True)
    for name, measure in spec.measures_of("answers").items():
        if measure.extract and any(references):
            _check_pattern(name, measure.extract, references, say)
        fingerprints[name] = try_metric(scoring, name, measure)
    return fingerprints


def try_metric(scoring: Scoring, name: str, measure: Measure) -> str:
    """Returns its fingerprint. A reward function takes only real answers, so just its arguments' names are checked."""
    references = [question.reference for question in scoring.questions]
    if measure.kind and METRICS[measure.kind].needs_references and references and not any(references):
        raise InputError(f"{name} compares answers with their references, and these rows have none.")
    runs = []
    if references and measure.function:
        tried = references[:TRIED_ON]
        runs.append(tried if measure.scorer and all(tried) else [])
    try:
        return scoring.rows(name, measure, runs)[1]
    except ScorerFailed as error:
        raise InputError(str(error)) from None


def _check_pattern(name: str, pattern: str, references: list[str], say: Say) -> None:
    missed = [text for text in references if extracted(pattern, text) is None]
    if len(missed) == len(references):
        raise InputError(
            f"metrics.{name}.extract matches none of the references, such as {missed[0][-80:]!r}. It is applied to "
            "answers and references alike. In YAML, write it in single quotes."
        )
    if missed:
        say(f"metrics.{name}.extract does not match {len(missed)} of {len(references)} references, which count whole.")
