"""Migrates from format 1 to format 2.

Two releases marked what they stored as format 1: 8cf63ad, and 6199cb7, which stores more ("format 1b"). The second may
also have continued a study of the first, so each record and file is judged by what it holds.
"""

import json
from typing import Any

from sqlalchemy import select

from sweeper.migrations.to_format_2.records import migrate_store
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.settings import SPLITS
from sweeper.store import schema
from sweeper.store.records import StudyRecord
from sweeper.store.studies import StudyStore

__all__ = ["migrate_folder", "migrate_store"]


def migrate_folder(store: StudyStore, study: StudyRecord, folder: StudyFolder) -> None:
    from sweeper.migrations.to_format_2 import checkpoints, tokens, warnings  # other commands are spared their imports

    for variant in study.variants:
        if variant.data:
            tokens.migrate(folder.data / variant.data, variant.spec, _stored_sources(store))
    if study.spec.kind.knows_training:
        checkpoints.migrate(store, folder)
        warnings.migrate(store, folder)
    if study.spec.sweep.limits:
        with store.change() as change:
            change.save_constraints(change.trials())


def _stored_sources(store: StudyStore) -> dict[str, Any]:
    """Returns the data's paths as they were stored. A reader gives those that came along, if the project has moved."""
    with store.database.reading() as connection:
        body = connection.scalar(select(schema.studies.c.body).where(schema.studies.c.uid == store.uid))
    data = json.loads(str(body))["settings"]["data"]
    return {split: data[split] for split in SPLITS}
