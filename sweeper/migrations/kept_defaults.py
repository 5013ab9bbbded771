"""Lets a study go on with the defaults that it began with, also where a later release has others.

Its migration notes those in the `defaults` of the study and of each variant. Any other study has none.
"""

from typing import Any

from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord, VariantRecord
from sweeper.wording import Say, params_text


def with_kept_defaults(spec: Spec, stored: StudyRecord | VariantRecord) -> Spec:
    """Returns the spec with the study's defaults in place of what it leaves out, or leaves at `auto`."""
    if not _applies(spec, stored):
        return spec
    return spec.with_settings({name: value for name, value in stored.defaults.items() if _is_left_open(spec, name)})


def written_out(spec: Spec, stored: StudyRecord | VariantRecord) -> Spec:
    """Marks the values of a spec that was made from the stored one as given, also those that equal today's default."""
    if not _applies(spec, stored):
        return spec
    return spec.with_settings({name: _value_of(spec, name) for name in stored.defaults})


def tell(spec: Spec, stored: StudyRecord, say: Say) -> None:
    """Names the old defaults that the study runs on, if there are any."""
    if not _applies(spec, stored):
        return
    used = {name: value for name, value in stored.defaults.items() if _value_of(spec, name) == value}
    if used:
        say(f"This study keeps the defaults that it began with: {params_text(used)}")
        say("  For today's, start another study: sweeper run SPEC --set study=NAME")


def _applies(spec: Spec, stored: StudyRecord | VariantRecord) -> bool:
    """Tells whether the stored defaults hold. A study with no score yet may still become another kind of study."""
    return bool(stored.defaults) and spec.kind.knows_training and spec.train.objective == stored.spec.train.objective


def _is_left_open(spec: Spec, name: str) -> bool:
    if name == "train.learning_rate":  # loading a spec writes its objective's default in
        return spec.train.learning_rate == spec.train.task.learning_rate(spec.train.method)
    section, setting = _place_of(spec, name)
    if name == "data.eval" and section.eval is None:  # to a study with this default, null has always meant the default
        return True
    return setting not in section.model_fields_set or getattr(section, setting) == "auto"


def _value_of(spec: Spec, name: str) -> Any:
    section, setting = _place_of(spec, name)
    return getattr(section, setting)


def _place_of(spec: Spec, name: str) -> tuple[Any, str]:
    """Returns the section that holds the setting with this dotted name, and its name there."""
    *path, setting = name.split(".")
    section = spec
    for part in path:
        section = getattr(section, part)
    return section, setting
