"""What defines a study's score, and so cannot change once trials exist."""

import json
from typing import Any

from sweeper.spec.settings import Spec


def identity_of(spec: Spec, model_commit: str | None = None, data_digest: str | None = None) -> dict[str, Any]:
    """The data's content stands for every setting that shapes it, so files may move or be saved another way."""
    names = sorted(spec.search) if spec.is_plain else ["(variants)"]  # a variant may bring names of its own
    identity: dict[str, Any] = {"seed": spec.seed, "searched names": names, "command": spec.command}
    identity["sweep.other_metrics"] = spec.sweep.other_metrics
    identity |= {
        f"sweep.{name}": getattr(spec.sweep, name) for name in ("metric", "direction", "select", "evaluate_at")
    }
    if not spec.kind.knows_training:
        return identity
    if spec.measures_of("answers"):
        identity["sweep.generation"] = spec.sweep.generation.model_dump(include={"max_new_tokens", "max_examples"})
    if not spec.is_plain:  # each variant has an identity of its own, and they share the eval rows
        return identity | {"train.objective": spec.train.objective, "the data's content": data_digest}
    model = spec.built_in()[0].model_dump(include={"quantization", "double_quant", "dtype", "added_tokens"})
    identity |= {f"model.{name}": value for name, value in model.items() if value != "auto"}
    identity |= {f"train.{name}": value for name, value in spec.train.model_dump(exclude=set(spec.search)).items()}
    return identity | {"the model's commit": model_commit, "the data's content": data_digest}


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
    """The `model` and `data` settings that differ, to explain a changed commit or content."""

    def flat(spec: Spec) -> dict[str, Any]:
        sections = spec.model_dump(mode="json", include={"model", "data"})
        return {f"{section}.{name}": value for section in sections for name, value in (sections[section] or {}).items()}

    return differences(flat(stored), flat(given))
