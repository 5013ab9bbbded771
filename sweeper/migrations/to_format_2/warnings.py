"""Earlier releases kept the warnings about the data only beside the tokens."""

from sweeper.data import warnings
from sweeper.data.prepared import Prepared
from sweeper.protocol.folders import StudyFolder
from sweeper.store.studies import StudyStore


def migrate(store: StudyStore, folder: StudyFolder) -> None:
    """Tokens that are damaged have none, until a run makes them again."""

    def whole(name: str | None) -> Prepared | None:
        if name and (prepared := Prepared(folder.data / name)).is_whole():
            return prepared
        return None

    with store.read() as reader:
        study = reader.study
    rows = whole(study.eval_rows)
    shared = warnings.of_shared_rows(rows) if rows else []
    by_variant = {}
    for variant in study.variants:
        if prepared := whole(variant.data):
            loss_sets = {metric: tokens for metric, name in variant.loss_sets.items() if (tokens := whole(name))}
            by_variant[variant.key] = [*shared, *warnings.of_tokens(prepared, loss_sets)]
    with store.change() as change:
        for key, recovered in by_variant.items():
            change.study.variant(key).data_warnings = recovered
        change.save_study()
