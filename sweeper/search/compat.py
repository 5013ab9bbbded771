"""Optuna's private names. Samplers and pruners keep notes in system attributes, which only its storage gives out."""

from typing import Any

import optuna


def study_notes(study: optuna.Study) -> dict[str, Any]:
    return study._storage.get_study_system_attrs(study._study_id)


def restore_study_notes(study: optuna.Study, notes: dict[str, Any]) -> None:
    for key, value in notes.items():
        study._storage.set_study_system_attr(study._study_id, key, value)
