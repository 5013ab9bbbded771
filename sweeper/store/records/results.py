"""What is found out about a study's winner after the search: on the test set, and on new seeds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from sweeper.protocol.keys import Keyed


@dataclass(frozen=True)
class HeldOutScores(Keyed, keys="trial weights digest scored_with examples metrics baseline gain_interval"):
    """What a winner and its untuned model scored on the test set."""

    trial: int
    weights: str  # relative to the study's folder
    digest: str  # of the test set's tokens
    scored_with: dict[str, str]  # the metrics' fingerprints
    examples: int
    metrics: dict[str, float | None]
    baseline: dict[str, float | None]
    gain_interval: list[float] | None


@dataclass(frozen=True)
class Finalist(Keyed, keys="number seeds scores diverged mean interval"):
    """A trial that `confirm` retrained on new seeds. One that diverged on any has no mean and no interval."""

    number: int
    seeds: list[int | None]
    scores: list[float]
    diverged: int  # on how many seeds
    mean: float | None
    interval: list[float] | None


@dataclass(frozen=True)
class Confirmation:
    """The result of `confirm`."""

    choice: int
    tied: list[int]  # the finalists that cannot be told from it
    finalists: list[Finalist]  # best first
    test: dict[str, float | None] | None = None  # the choice's scores on the test set
    keeps_weights: bool = False  # a script's weights are its own affair, so nothing is stored of them
    weights: str | None = None  # the choice's, relative to the study's folder
    unknown_keys: dict[str, Any] = field(default_factory=dict)  # they are stored and shown as they were read

    @property
    def steady_finalists(self) -> list[Finalist]:
        """Returns those that diverged on no seed."""
        return [finalist for finalist in self.finalists if not finalist.diverged]

    def to_json(self) -> dict[str, Any]:
        body: dict[str, Any] = {
            "choice": self.choice,
            "tied": self.tied,
            "finalists": [finalist.to_json() for finalist in self.finalists],
            "test": self.test,
        }
        if self.keeps_weights:
            body["weights"] = self.weights
        return body | self.unknown_keys

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Self:
        known = ("choice", "tied", "finalists", "test", "weights")
        return cls(
            choice=body["choice"],
            tied=body["tied"],
            finalists=[Finalist.from_json(finalist) for finalist in body["finalists"]],
            test=body["test"],
            keeps_weights="weights" in body,
            weights=body.get("weights"),
            unknown_keys={key: value for key, value in body.items() if key not in known},
        )
