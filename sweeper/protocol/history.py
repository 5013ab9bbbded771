"""One entry of a trial's history."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class HistoryPoint:
    """What one evaluation scored. It is stored, sent and shown as one flat object: the progress, then each metric."""

    progress: float
    scores: dict[str, Any]  # by metric; None for one that was not finite

    def to_json(self) -> dict[str, Any]:
        return {"progress": self.progress, **self.scores}

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Self:
        return cls(body["progress"], {name: value for name, value in body.items() if name != "progress"})

    def with_scores(self, scores: Mapping[str, Any]) -> "HistoryPoint":
        """Returns a copy in which these scores are added or replaced."""
        return HistoryPoint(self.progress, {**self.scores, **scores})
