"""Makes the spec of a study that goes on from the store."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.migrations.kept_defaults import written_out
from sweeper.spec.loading import Overrides, SpecSource, as_written, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord, VariantRecord


def is_spec(name: SpecSource) -> bool:
    """Tells whether a study is named by its spec, as a file or a dict, and not by its name."""
    if isinstance(name, Mapping):
        return True
    path = Path(name)
    return path.suffix.lower() in (".yaml", ".yml") or (bool(path.suffix) and path.is_file())


def workdir_of(record: StudyRecord, named_as: object) -> Path:
    """Returns where a study's script runs: beside the spec file that names it, which may be a copy."""
    if isinstance(named_as, str | os.PathLike) and is_spec(named_as):
        return Path(named_as).absolute().parent
    if _is_in_a_copy(record):
        return Path.cwd()
    return Path(record.workdir)


def _is_in_a_copy(record: StudyRecord) -> bool:
    """Tells whether the current folder is a copy of the study's project.

    Where the study's folder lies outside its project, only the spec file shows that.
    """
    before = Path(record.workdir)
    if before.is_dir() and before.is_relative_to(Path.cwd()):
        return False
    for file in (*Path.cwd().glob("*.yaml"), *Path.cwd().glob("*.yml")):
        if (before / file.name).is_file() or not before.is_dir():
            with contextlib.suppress(InputError):  # it is some other kind of file
                spec, _ = load_with_folder(file, inputs=False)
                if spec.folder == record.folder.path:
                    return True
    return False


def stored_variant_spec(variant: VariantRecord, overrides: Overrides) -> Spec:
    """Returns a stored variant's settings with `overrides`."""
    _refuse_child(variant.study)
    return _with_overrides(variant, overrides)


def _refuse_child(record: StudyRecord) -> None:
    if record.parent is not None:
        raise InputError(
            f"{record.name} is a child study. Continue it with the command that began it: confirm or final."
        )


def _with_overrides(record: StudyRecord | VariantRecord, overrides: Overrides) -> Spec:
    if not overrides:
        return record.spec
    spec, _ = load_with_folder(as_written(record.spec), overrides, inputs=False)
    return written_out(spec, record)


def stored_spec(record: StudyRecord, named_as: object, overrides: Overrides) -> tuple[Spec, bool]:
    """Returns the study's spec with `overrides`, and whether its tokens still serve. A file may add a `data.test`."""
    _refuse_child(record)
    stored = record.spec
    spec = _with_overrides(record, overrides)
    if isinstance(named_as, str | os.PathLike | Mapping) and is_spec(named_as) and spec.data:
        given = load_with_folder(named_as, overrides, inputs=False)[0].data
        if given and given.test not in (None, "auto", spec.data.test):
            spec = spec.with_settings({"data.test": given.test})
    shaping: Any = {"data": True, "model": {"adapter", "pad_token", "chat_template", "chat_template_args"}}
    same_data = spec.model_dump(include=shaping) == stored.model_dump(include=shaping)
    return spec, same_data and spec.train.objective == stored.train.objective
