"""Copies the warnings about the data into the store. Earlier releases kept them only beside the tokens."""

from sweeper.data import warnings
from sweeper.data.prepared import Prepared
from sweeper.migrations.note_kinds import kind_of
from sweeper.protocol.folders import StudyFolder
from sweeper.store.records import VariantRecord
from sweeper.store.studies import StudyStore


def migrate(store: StudyStore, folder: StudyFolder) -> None:
    """Stores each variant's warnings. Tokens that are damaged have none, until a run makes them again."""
    with store.read() as reader:
        study = reader.study
    rows = _if_whole(folder, study.eval_rows)
    shared = warnings.of_shared_rows(rows) if rows else []
    by_variant = {}
    for variant in study.variants:
        tokens = _if_whole(folder, variant.data)
        if tokens:
            by_variant[variant.key] = shared + warnings.of_tokens(tokens, _loss_sets(folder, variant), kind_of)
    with store.change() as change:
        for key, recovered in by_variant.items():
            change.study.variant(key).data_warnings = recovered
        change.save_study()


def _loss_sets(folder: StudyFolder, variant: VariantRecord) -> dict[str, Prepared]:
    loss_sets = {}
    for metric, name in variant.loss_sets.items():
        tokens = _if_whole(folder, name)
        if tokens:
            loss_sets[metric] = tokens
    return loss_sets


def _if_whole(folder: StudyFolder, name: str | None) -> Prepared | None:
    """Returns the study's folder of tokens with this name, unless it is missing or damaged."""
    if not name:
        return None
    tokens = Prepared(folder.data / name)
    return tokens if tokens.is_whole() else None
