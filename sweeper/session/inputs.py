"""The model and the tokens of a study: its own where it has begun, else those that its spec names."""

import contextlib
import os
from collections.abc import Iterator

from sweeper.data import continuing, models
from sweeper.data.prepare import Prepared, prepare
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord
from sweeper.wording import Say


def tokens_of(
    spec: Spec, files: models.ModelFiles, stored: StudyRecord | None, say: Say, trust_data: bool = False
) -> Prepared:
    own = Prepared(StudyFolder(spec.folder).data / stored.data) if stored and stored.data else None
    if stored is None or own is None or not own.is_whole():
        if own is not None:
            say(f"The tokens in {own.path} are missing or damaged, and are made again from the data.")
        return prepare(spec, files)
    if not trust_data:
        return continuing.tokens_for(spec, files, stored.spec, own, say)
    continuing.say_if_outdated(spec, files, own, say)
    return own


def locate_model(spec: Spec, stored: StudyRecord | None) -> models.ModelFiles:
    model, before = spec.built_in()[0], stored.spec.model if stored else None
    unchanged = stored and before and (before.name, before.revision) == (model.name, model.revision)
    return models.locate(model, stored.model_commit if stored and unchanged else None)


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    defaults = {"TRANSFORMERS_VERBOSITY": "error", "DATASETS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}
    if not os.isatty(2):
        defaults |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
