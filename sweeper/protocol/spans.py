"""Where and when each attempt at a trial ran. The driver writes it, the store keeps it, and the search reads it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from sweeper.protocol.history import HistoryPoint
from sweeper.protocol.keys import Keyed


@dataclass(frozen=True)
class UnsavedEnd(Keyed, keys="progress evaluation"):
    """How far an attempt had come that was cut off when only its saving was left."""

    progress: float
    evaluation: HistoryPoint  # the one that was to count

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"evaluation": self.evaluation.to_json()}

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Self:
        return cls(body["progress"], HistoryPoint.from_json(body["evaluation"]))


@dataclass
class Span(
    Keyed,
    keys="host devices count layout start end reports seat most_neighbours shared_seconds ready heard leaving "
    "ending:unsaved_end",
):
    """One attempt. Its times are seconds since the epoch."""

    host: str
    devices: str  # the slot's label
    count: int  # of the devices
    layout: str  # that of the checkpoints that it writes
    start: float
    end: float
    reports: int = 0  # how many evaluations it has sent
    seat: int = 0  # on a GPU that trials share
    most_neighbours: int = 0  # the other workers that were on that GPU at one time
    shared_seconds: float = 0.0  # the part of its time that the trials beside it are charged for
    # Each of the rest is stored once it has happened.
    ready: float | None = None  # when it had loaded its model
    heard: bool = False  # whether a script has shown where it went on from
    leaving: float | None = None  # when a script was told to save and exit
    unsaved_end: UnsavedEnd | None = None

    @property
    def device_seconds(self) -> float:
        return (self.end - self.start - self.shared_seconds) * self.count

    def to_json(self) -> dict[str, Any]:
        body = super().to_json()
        if self.unsaved_end:
            body["ending"] = self.unsaved_end.to_json()
        return {key: value for key, value in body.items() if value is not None and value is not False}

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Self:
        span = super().from_json(body)
        if "ending" in body:
            span.unsaved_end = UnsavedEnd.from_json(body["ending"])
        return span
