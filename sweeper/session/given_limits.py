"""Finds the limits by which a command judges a stored study, if they were edited or set since it ran."""

import json
from collections.abc import Mapping
from pathlib import Path

from sweeper.spec.limits import Limits
from sweeper.spec.loading import Overrides, SpecSource, as_written, assignments, document, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord


def written_limits(source: SpecSource) -> str:
    """Returns `sweep.limits` as a spec has it before any `--set`, as the text that is stored: empty for none."""
    values = source if isinstance(source, Mapping) else document.from_file(Path(source)).values
    sweep = values.get("sweep")
    if not isinstance(sweep, Mapping) or not sweep.get("limits"):
        return ""
    return json.dumps(document.plain(sweep["limits"]), sort_keys=True, default=str)


def limits_from_spec(study: StudyRecord, source: SpecSource, spec: Spec, overrides: Overrides) -> Limits | None:
    """Returns the spec's limits, or None if the stored ones hold.

    `spec` is `source` with `overrides`. An unedited file leaves in force what `run` was given with `--set`.
    """
    if _sets_limits(overrides) or written_limits(source) != study.written_limits:
        return spec.sweep.limits
    return None


def limits_from_overrides(study: StudyRecord, overrides: Overrides) -> Limits | None:
    """Returns the stored limits with `overrides`, or None if those set no limit."""
    if not _sets_limits(overrides):
        return None
    spec, _ = load_with_folder(as_written(study.spec), overrides, inputs=False)
    return spec.sweep.limits


def _sets_limits(overrides: Overrides) -> bool:
    names = (assignment.partition("=")[0].strip() for assignment in assignments(overrides))
    return any(name in ("sweep", "sweep.limits") or name.startswith("sweep.limits.") for name in names)
