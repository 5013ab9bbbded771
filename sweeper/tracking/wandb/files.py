"""The study's `wandb/` folder, which also records what has been published."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from sweeper.protocol.folders import Folder, entry, write_atomically
from sweeper.protocol.keys import Keyed


@dataclass(frozen=True)
class Destination(Keyed, keys="server entity project"):
    server: str
    entity: str | None
    """None stands for the account's default, which only the server knows."""
    project: str


class WandbFolder(Folder):
    lock: Path = entry("lock")
    uploads: Path = entry("uploaded")
    certificates: Path = entry("trusted.pem")
    staging: Path = entry("staging")  # the client's copies of the tables, which an offline summary points to
    view: Path = entry("view")  # holds the saved view's link

    def uploaded(self, run_id: str) -> Path:
        """Exists once the server has the whole run."""
        return self.uploads / run_id

    def _destination(self, online: bool) -> Path:
        return self.path / f"destination-{'online' if online else 'offline'}.json"

    def uploads_went_to(self, place: Destination) -> bool:
        note = self._destination(online=True)
        if not note.exists():
            return False
        old = Destination.from_json(json.loads(note.read_text()))
        return old == replace(place, entity=place.entity or old.entity)

    def upload_to(self, place: Destination) -> None:
        """Forgets what was sent anywhere else."""
        if not self.uploads_went_to(place):
            for note in (*self.uploads.iterdir(), self.view, self.summarised(True)):
                note.unlink(missing_ok=True)
        write_atomically(self._destination(True), json.dumps(place.to_json()))

    def write_for(self, place: Destination) -> None:
        """An offline run names its entity and project, so those that name others go, to be written again."""
        note, text = self._destination(False), json.dumps([place.entity, place.project])
        if note.exists() and note.read_text() != text:
            self.remove_offline("*")
            self.summarised(False).unlink(missing_ok=True)
        write_atomically(note, text)

    def forget(self) -> None:
        """Every run is then published again, with the scores that it now has."""
        self.remove_offline("*")
        for note in (*self.uploads.glob("*"), self.summarised(True), self.summarised(False)):
            note.unlink(missing_ok=True)

    def scratch(self) -> Path:
        """Where W&B works. An offline run moves out of here when it is whole."""
        (self.path / "partial").mkdir(exist_ok=True)
        return self.path / "partial"

    def offline_ids(self) -> set[str]:
        return {folder.name.rpartition("-")[2] for folder in self.path.glob("offline-run-*")}

    def remove_offline(self, run_id: str) -> None:
        for folder in self.path.glob(f"offline-run-*-{run_id}"):
            shutil.rmtree(folder)

    def summarised(self, online: bool) -> Path:
        """Holds what the summary run shows: the winner, the trials' count, and 0 or 1 for answers and a test score."""
        return self.path / f"summary-{'online' if online else 'offline'}"
