"""Finds a variant's model and tokens: the stored ones if it has begun, else those that its spec names."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from sweeper import migrations
from sweeper.data import eval_rows, kept_tokens
from sweeper.data.fingerprints import Inputs
from sweeper.data.notes import NoteKind
from sweeper.data.prepare import prepare
from sweeper.data.prepared import Prepared
from sweeper.errors import InputError
from sweeper.migrations.note_kinds import kind_of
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
    if rows is None:
        return _kept_or_new_tokens(spec, files, stored, say, trust_data)
    tokens = _kept_or_new_tokens(eval_rows.applied(spec, rows), files, stored, say, trust_data)
    _check_eval_rows_are_whole(tokens)
    return tokens


def _check_eval_rows_are_whole(tokens: Prepared) -> None:
    for note in tokens.read_summary().notes:
        if note.source == "eval" and kind_of(note) is NoteKind.NOT_WHOLE:
            raise InputError(
                f"it cannot answer all of the study's eval examples whole: {note.count:,} {note.what}. "
                "Raise its data.max_length, or start another study."
            )


def _kept_or_new_tokens(
    spec: Spec, files: model_files.ModelFiles, stored: VariantRecord | None, say: Say, trust_data: bool
) -> Prepared:
    if stored is None or not stored.data:
        return prepare(spec, files)
    kept = Prepared(StudyFolder(spec.folder).data / stored.data)
    if not kept.is_whole():
        say(f"The tokens in {kept.path} are missing or damaged, and are made again from the data.")
        return prepare(spec, files)
    model, _ = spec.built_in()
    if model.adapter:
        _check_kept_adapter(model.adapter, kept)
    if trust_data:
        return kept
    inputs = Inputs(spec, files.commit)
    migrations.recover_origin(kept, inputs, stored.spec)
    return kept_tokens.tokens_for(spec, files, inputs, kept)


def _check_kept_adapter(name: str, tokens: Prepared) -> None:
    """Checks the study's copy of the adapter. Trials train beside it, and `resume` looks at no other."""
    if not tokens.adapter.exists():
        return
    try:
        check_joinable(name, read_config(tokens.adapter))
    except InputError as error:
        advice = "This study's trials did not start from that adapter's model. Start another with --set study=NAME."
        raise InputError(f"{error}\n  {advice}") from None


def located(spec: Spec, stored: VariantRecord | None) -> tuple[Spec, model_files.ModelFiles]:
    """Returns the spec and its model's files.

    Where `model.name` turns out to be an adapter's, that spec names its base instead, and it as `model.adapter`.
    """
    model, _ = spec.built_in()
    before = stored.spec.model if stored else None
    if before and before.adapter == model.name and not model.adapter:
        base_and_adapter = before.model_dump(include={"name", "revision", "adapter"})
    else:
        try:
            return spec, locate_model(spec, stored)
        except InputError:
            folder = _adapter_folder(model.name)
            if folder is None:
                raise
        base_and_adapter = as_base_and_adapter(model, model.name, folder)
    spec = spec.with_settings({f"model.{name}": value for name, value in base_and_adapter.items()})
    return spec, locate_model(spec, stored)


def _adapter_folder(name: str) -> Path | None:
    """Returns the folder with the adapter's config, if this path or Hub id is an adapter's."""
    folder = Path(name) if name.startswith("/") else adapters.config_on_hub(name)
    if folder and is_adapter(folder):
        return folder
    return None


def locate_model(spec: Spec, stored: VariantRecord | None) -> model_files.ModelFiles:
    """Returns the model's files, at the commit that the variant is pinned to if it still names the same model."""
    model, _ = spec.built_in()
    pinned_commit = None
    if stored is not None:
        before = stored.spec.model
        if before and (before.name, before.revision) == (model.name, model.revision):
            pinned_commit = stored.model_commit
    return model_files.locate(model, pinned_commit)


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Keeps Hugging Face's libraries from logging, unless the user has set their variables."""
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
