"""The model and the tokens of a variant: its own where it has begun, else those that its spec names."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from sweeper import migrations
from sweeper.data import eval_rows, kept_tokens
from sweeper.data.fingerprints import Inputs
from sweeper.data.prepare import prepare
from sweeper.data.prepared import Prepared
from sweeper.errors import InputError
from sweeper.models import adapters, model_files
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.inputs.adapters import as_base_and_adapter, check_joinable, is_adapter, read_config
from sweeper.spec.inputs.held_out import EVAL_IS_NEEDED
from sweeper.spec.settings import Spec
from sweeper.store.records import VariantRecord
from sweeper.wording import Say


def require_eval_set(spec: Spec) -> None:
    """Refuses a `data.eval` of null. A stored study's own defaults must have been filled in by now."""
    if spec.data and spec.data.eval is None:
        raise InputError(EVAL_IS_NEEDED)


def tokens_of(
    spec: Spec,
    files: model_files.ModelFiles,
    stored: VariantRecord | None,
    say: Say,
    trust_data: bool = False,
    rows: Prepared | None = None,
) -> Prepared:
    """Returns a variant's tokens. A searched one is evaluated on the `rows` that it shares with the others."""
    require_eval_set(spec)
    if rows is not None:
        eval_rows.check_whole(found := tokens_of(eval_rows.applied(spec, rows), files, stored, say, trust_data))
        return found
    own = Prepared(StudyFolder(spec.folder).data / stored.data) if stored and stored.data else None
    if stored is None or own is None or not own.is_whole():
        if own is not None:
            say(f"The tokens in {own.path} are missing or damaged, and are made again from the data.")
        return prepare(spec, files)
    if adapter := spec.built_in()[0].adapter:
        _check_kept_adapter(adapter, own)
    if trust_data:
        return own
    inputs = Inputs(spec, files.commit)
    migrations.recover_origin(own, inputs, stored.spec)
    return kept_tokens.tokens_for(spec, files, inputs, own)


def _check_kept_adapter(name: str, tokens: Prepared) -> None:
    """Trials train beside the study's copy, which is all that `resume` looks at."""
    if not tokens.adapter.exists():
        return
    try:
        check_joinable(name, read_config(tokens.adapter))
    except InputError as error:
        advice = "This study's trials did not start from that adapter's model. Start another with --set study=NAME."
        raise InputError(f"{error}\n  {advice}") from None


def located(spec: Spec, stored: VariantRecord | None) -> tuple[Spec, model_files.ModelFiles]:
    """Where the name turns out to be an adapter's, the spec then names its base, and it as `model.adapter`."""
    model, before = spec.built_in()[0], stored.spec.model if stored else None
    if before and before.adapter == model.name and not model.adapter:
        found = before.model_dump(include={"name", "revision", "adapter"})
    else:
        try:
            return spec, locate_model(spec, stored)
        except InputError:
            folder = Path(model.name) if model.name.startswith("/") else adapters.config_on_hub(model.name)
            if not (folder and is_adapter(folder)):
                raise
        found = as_base_and_adapter(model, model.name, folder)
    spec = spec.with_settings({f"model.{name}": value for name, value in found.items()})
    return spec, locate_model(spec, stored)


def locate_model(spec: Spec, stored: VariantRecord | None) -> model_files.ModelFiles:
    model, before = spec.built_in()[0], stored.spec.model if stored else None
    unchanged = stored and before and (before.name, before.revision) == (model.name, model.revision)
    return model_files.locate(model, stored.model_commit if stored and unchanged else None)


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
