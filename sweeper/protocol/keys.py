"""Dataclasses whose JSON keys are written out, so that a field can be renamed without changing what is stored."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar


class Keyed:
    """`keys` names the key of every field. Where the two differ, write `key:field`."""

    fields_by_key: ClassVar[dict[str, str]]

    def __init_subclass__(cls, keys: str = "") -> None:
        cls.fields_by_key = {}
        for entry in keys.split():
            key, _, field = entry.partition(":")
            cls.fields_by_key[key] = field or key
        if unmatched := set(cls.fields_by_key.values()) ^ set(inspect.get_annotations(cls)):
            raise TypeError(f"The keys and the fields of {cls.__name__} differ in {', '.join(sorted(unmatched))}.")

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in self.fields_by_key.items()}

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Self:
        """Reads the keys that it knows. A newer one is passed over, and a missing one takes its default."""
        return cls(**{name: body[key] for key, name in cls.fields_by_key.items() if key in body})


K = TypeVar("K", bound=Keyed)


def dump_part(part: Keyed | None) -> dict[str, Any] | None:
    """Returns the JSON of a part that may be absent."""
    return None if part is None else part.to_json()


def load_part(kind: type[K], body: Mapping[str, Any] | None) -> K | None:
    """Reads a part that may be absent."""
    return None if body is None else kind.from_json(body)
