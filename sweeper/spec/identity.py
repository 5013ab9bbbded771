"""What defines a study's score, and so cannot change once trials exist."""

import json
from typing import Any

from sweeper.spec.settings import Spec


def identity_of(spec: Spec, model_commit: str | None = None, data_digest: str | None = None) -> dict[str, Any]:
    """Returns the values that must stay the same, by the names that messages give them.

    The data's content stands for every setting that shapes it, so files may move or be saved another way.
    """
    identity = _search_identity(spec)
    if not spec.kind.knows_training:
        return identity
    if spec.measures_of("answers"):
        identity["sweep.generation"] = spec.sweep.generation.model_dump(include={"max_new_tokens", "max_examples"})
    if spec.is_plain:
        identity |= _fixed_settings(spec)
        identity["the model's commit"] = model_commit
    else:  # each variant has an identity of its own, and they share the eval rows
        identity["train.objective"] = spec.train.objective
    identity["the data's content"] = data_digest
    return identity


def _search_identity(spec: Spec) -> dict[str, Any]:
    """Returns the part of the identity that a script's study has too."""
    names = sorted(spec.search) if spec.is_plain else ["(variants)"]  # a variant may bring names of its own
    return {
        "seed": spec.seed,
        "searched names": names,
        "command": spec.command,
        "sweep.other_metrics": spec.sweep.other_metrics,
        "sweep.metric": spec.sweep.metric,
        "sweep.direction": spec.sweep.direction,
        "sweep.select": spec.sweep.select,
        "sweep.evaluate_at": spec.sweep.evaluate_at,
    }


def _fixed_settings(spec: Spec) -> dict[str, Any]:
    """Returns the model's settings that change a score, and the hyperparameters that are not searched."""
    model, _ = spec.built_in()
    of_model = model.model_dump(include={"quantization", "double_quant", "dtype", "added_tokens"})
    of_train = spec.train.model_dump(exclude=set(spec.search))
    settings = {f"model.{name}": value for name, value in of_model.items() if value != "auto"}
    return settings | {f"train.{name}": value for name, value in of_train.items()}


def changed_names(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Returns the names whose values differ. A name on one side only is a setting that moved to or from `search`."""
    return [name for name in stored if name in given and stored[name] != given[name]]


def differences(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Returns a line for each changed name, with both of its values."""
    return [
        f"{name}: {json.dumps(stored[name], ensure_ascii=False)} -> {json.dumps(given[name], ensure_ascii=False)}"
        for name in changed_names(stored, given)
    ]


def section_differences(stored: Spec, given: Spec) -> list[str]:
    """Returns a line for each `model` and `data` setting that differs, to explain a changed commit or content."""
    return differences(_model_and_data(stored), _model_and_data(given))


def _model_and_data(spec: Spec) -> dict[str, Any]:
    settings = {}
    for section, values in spec.model_dump(mode="json", include={"model", "data"}).items():
        for name, value in (values or {}).items():
            settings[f"{section}.{name}"] = value
    return settings
