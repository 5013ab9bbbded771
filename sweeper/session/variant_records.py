"""Writes what a run has set up into the study's records of its variants."""

import statistics
from collections.abc import Iterable

from sweeper.data import warnings
from sweeper.data.prepared import Prepared
from sweeper.driver.kinds import ReadyVariant, Setup
from sweeper.migrations.note_kinds import kind_of
from sweeper.protocol.data_warnings import DataWarning
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.identity import identity_of
from sweeper.spec.space import extremes
from sweeper.spec.variants import VARIANT_SECTIONS
from sweeper.store.records import StudyRecord, VariantRecord

FULL_TUNING = 1.5  # its cost over LoRA's: the backward pass also finds every weight's gradient
DIFFERENT_ANSWERS = (
    "The variants' templates give the eval rows different answers, so their scores may not be comparable."
)


def remember_variants(study: StudyRecord, setup: Setup) -> None:
    """Notes in the study what this run set up: each variant, those that were left out, and their shared eval rows."""
    study.faults = dict(setup.faults)
    study.eval_rows = setup.eval_rows or study.eval_rows
    if not setup.spec.train.task.learns_from_rewards:
        study.full_group_size = None
    elif study.full_group_size is None:
        study.full_group_size = max(variant.spec.largest_group_size for variant in setup.variants.values())
    _add_new_variants(study, setup)
    shared_warnings = _shared_warnings(setup)
    for key, variant in setup.variants.items():
        _update(study.variant(key), variant, shared_warnings)


def answers_differ(variants: Iterable[ReadyVariant]) -> bool:
    """Tells whether the variants' templates give the eval rows different references."""
    references = {tuple(question.reference.strip() for question in variant.questions) for variant in variants}
    return len(references) > 1


def _add_new_variants(study: StudyRecord, setup: Setup) -> None:
    """Gives each its weight. A budget's full trial is one of the costliest variant that the study began with."""
    known = study.variants_for(setup.spec)
    costs = {key: _cost(variant) for key, variant in setup.variants.items() if key not in known}
    if not costs:
        return
    unit = next((record.cost / record.weight for record in known.values()), max(costs.values()))
    for key, cost in costs.items():
        study.add_variant(key, parameters=setup.variants[key].parameters, cost=cost, weight=cost / unit)


def _cost(variant: ReadyVariant) -> float:
    """Returns a number in proportion to the arithmetic of a full trial."""
    spec = variant.spec
    tokens = Prepared(variant.data_path).read_summary().train.tokens
    epochs = statistics.fmean(spec.train_with(point).epochs_of(variant.examples) for point in extremes(spec.space))
    cost = variant.parameters * tokens * epochs
    if spec.train.method == "full":
        cost *= FULL_TUNING
    return cost


def _shared_warnings(setup: Setup) -> list[DataWarning]:
    """Returns the warnings that come of comparing variants."""
    shared = []
    if setup.eval_rows is not None:
        shared += warnings.of_shared_rows(Prepared(StudyFolder(setup.spec.folder).data / setup.eval_rows))
    if answers_differ(setup.variants.values()):
        shared.append(DataWarning(DIFFERENT_ANSWERS, DIFFERENT_ANSWERS))
    return shared


def _update(record: VariantRecord, variant: ReadyVariant, shared_warnings: list[DataWarning]) -> None:
    identity = identity_of(variant.spec, variant.model_commit, variant.data_digest)
    del identity["searched names"]  # they are the study's to keep
    record.identity = identity | record.identity
    record.label = variant.label
    record.settings = variant.spec.model_dump(mode="json", include=set(VARIANT_SECTIONS))
    record.model_commit = variant.model_commit
    record.data = variant.data_path.name
    record.loss_sets |= {name: path.name for name, path in variant.loss_sets.items()}
    loss_sets = {name: Prepared(path) for name, path in variant.loss_sets.items()}
    record.data_warnings = shared_warnings + warnings.of_tokens(Prepared(variant.data_path), loss_sets, kind_of)
