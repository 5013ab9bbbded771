"""The study's `wandb/` folder, which also records what has been published."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class WandbFolder:
    path: Path

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    @property
    def uploads(self) -> Path:
        return self.path / "uploaded"

    def uploaded(self, run_id: str) -> Path:
        """Exists once the server has the whole run."""
        return self.uploads / run_id

    def scratch(self) -> Path:
        """Where W&B works. An offline run moves out of here when it is whole."""
        (self.path / "partial").mkdir(exist_ok=True)
        return self.path / "partial"

    def offline_ids(self) -> set[str]:
        return {folder.name.rpartition("-")[2] for folder in self.path.glob("offline-run-*")}
