"""A warning about the data, as preparing it finds it and as the store keeps it."""

from dataclasses import dataclass

from sweeper.protocol.keys import Keyed


@dataclass(frozen=True)
class DataWarning(Keyed, keys="text public"):
    text: str  # it may quote a row or name a local file, so it stays on this machine
    public: str | None  # the same without either, if that can be said
