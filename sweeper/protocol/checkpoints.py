"""A trial's last checkpoint. The driver notes it, the store keeps it, and the next attempt's request names it."""

from dataclasses import dataclass
from typing import Any

from sweeper.protocol.keys import Keyed


@dataclass(frozen=True, kw_only=True)
class SavedCheckpoint(Keyed, keys="path progress cost weights unevaluated points layout seconds bytes:size"):
    """A trial's last `Checkpoint` message, with what the driver needs to take the trial back to it."""

    path: str  # relative to the trial's folder
    progress: float
    cost: float | None = None  # the seconds that saving took
    weights: str | None = None  # the best so far, which it refers to
    unevaluated: bool = False  # its step's evaluation is still to come
    points: int  # the length of the trial's curve until then
    layout: str  # only the same layout can load it
    seconds: float  # of the work that it holds
    size: int | None = None  # in bytes; measured, and stored, only for a script

    def to_json(self) -> dict[str, Any]:
        body = super().to_json()
        if self.size is None:
            del body["bytes"]
        return body
