"""What all stored documents share."""

import json
from typing import Self

from sweeper.protocol.keys import Keyed
from sweeper.spec.variants import PLAIN_KEY


class Document(Keyed):
    def dumps(self) -> str:
        return json.dumps(self.to_json())

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls.from_json(json.loads(text))


def dump_variant_key(key: str) -> str:
    """Returns the key as it is stored, where that of a plain study's one variant is empty."""
    return "" if key == PLAIN_KEY else key


def load_variant_key(stored: str) -> str:
    return stored or PLAIN_KEY
