"""The study's `wandb/` folder, which also records what has been published."""

import shutil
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

    def remove_offline(self, run_id: str) -> None:
        for folder in self.path.glob(f"offline-run-*-{run_id}"):
            shutil.rmtree(folder)

    @property
    def view(self) -> Path:
        """Holds the saved view's link."""
        return self.path / "view"

    def summarised(self, online: bool) -> Path:
        """Holds the winner and the number of trials that the summary run shows."""
        return self.path / f"summary-{'online' if online else 'offline'}"
