"""From format 1 to format 2.

Two releases marked what they stored as format 1: 8cf63ad, and 6199cb7, which stores more ("format 1b"). The second may
also have continued a study of the first, so each record and file is judged by what it holds.
"""

from sweeper.migrations.to_format_2.records import migrate_store
from sweeper.protocol.folders import StudyFolder
from sweeper.store.records import StudyRecord
from sweeper.store.studies import StudyStore

__all__ = ["migrate_folder", "migrate_store"]


def migrate_folder(store: StudyStore, study: StudyRecord, folder: StudyFolder) -> None:
    from sweeper.migrations.to_format_2 import checkpoints, tokens, warnings  # other commands are spared their imports

    for own in (study, *map(study.of, study.variants)):
        if own.data:
            tokens.migrate(folder.data / own.data, own.spec)
    if study.spec.kind.knows_training:
        checkpoints.migrate(store, folder)
        warnings.migrate(store, folder)
