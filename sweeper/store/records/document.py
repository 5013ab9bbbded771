"""What all stored documents share."""

import json
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from sweeper.protocol.keys import Keyed
from sweeper.spec.variants import PLAIN_KEY

K = TypeVar("K", bound=Keyed)


class Document(Keyed):
    def dumps(self) -> str:
        return json.dumps(self.to_json())

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls.from_json(json.loads(text))


def dump_part(part: Keyed | None) -> dict[str, Any] | None:
    return None if part is None else part.to_json()


def load_part(kind: type[K], body: Mapping[str, Any] | None) -> K | None:
    return None if body is None else kind.from_json(body)


def dump_variant_key(key: str) -> str:
    """Returns the key as it is stored, where that of a plain study's one variant is empty."""
    return "" if key == PLAIN_KEY else key


def load_variant_key(stored: str) -> str:
    return stored or PLAIN_KEY
