"""The limits by which a command judges a stored study, if they were edited or set since it ran."""

import json
from collections.abc import Mapping
from pathlib import Path

from sweeper.spec.limits import Limits
from sweeper.spec.loading import Overrides, SpecSource, as_written, assignments, document, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord


def written_limits(source: SpecSource) -> str:
    """Returns `sweep.limits` as a spec file or dict has it before any `--set`, or "" if it has none."""
    values = source if isinstance(source, Mapping) else document.from_file(Path(source)).values
    sweep = values.get("sweep")
    limits = sweep.get("limits") if isinstance(sweep, Mapping) else None
    return json.dumps(document.plain(limits), sort_keys=True, default=str) if limits else ""


def limits_from_spec(study: StudyRecord, source: SpecSource, spec: Spec, overrides: Overrides) -> Limits | None:
    """`spec` is `source` with `overrides`. An unedited file leaves in force what `run` was given with `--set`."""
    if _sets_limits(overrides) or written_limits(source) != study.written_limits:
        return spec.sweep.limits
    return None


def limits_from_overrides(study: StudyRecord, overrides: Overrides) -> Limits | None:
    if not _sets_limits(overrides):
        return None
    return load_with_folder(as_written(study.spec), overrides, inputs=False)[0].sweep.limits


def _sets_limits(overrides: Overrides) -> bool:
    names = (assignment.partition("=")[0].strip() for assignment in assignments(overrides))
    return any(name in ("sweep", "sweep.limits") or name.startswith("sweep.limits.") for name in names)
