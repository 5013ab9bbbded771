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
    entity: str | None  # None stands for the account's default, which only the server knows
    project: str


class WandbFolder(Folder):
    lock: Path = entry("lock")
    uploads: Path = entry("uploaded")
    certificates: Path = entry("trusted.pem")
    staging: Path = entry("staging")  # the client's copies of the tables, which an offline summary points to
    view: Path = entry("view")  # holds the saved view's link

    def uploaded(self, run_id: str) -> Path:
        """Returns the file that exists once the server has the whole run."""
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
            for note in (*self.uploads.iterdir(), self.view, self.summarised(online=True)):
                note.unlink(missing_ok=True)
        write_atomically(self._destination(online=True), json.dumps(place.to_json()))

    def write_for(self, place: Destination) -> None:
        """Removes the offline runs that name another entity or project, so that they are written again."""
        note = self._destination(online=False)
        text = json.dumps([place.entity, place.project])
        if note.exists() and note.read_text() != text:
            self.remove_offline("*")
            self.summarised(online=False).unlink(missing_ok=True)
        write_atomically(note, text)

    def forget(self) -> None:
        """Forgets all that was published, so that every run is published again with the scores that it now has."""
        self.remove_offline("*")
        for note in (*self.uploads.glob("*"), self.summarised(online=True), self.summarised(online=False)):
            note.unlink(missing_ok=True)

    def scratch(self) -> Path:
        """Returns the folder where W&B works. An offline run moves out of here when it is whole."""
        (self.path / "partial").mkdir(exist_ok=True)
        return self.path / "partial"

    def offline_ids(self) -> set[str]:
        return {folder.name.rpartition("-")[2] for folder in self.path.glob("offline-run-*")}

    def keep_offline(self, run_id: str, written: Path) -> None:
        """Moves a whole offline run out of the scratch folder, in place of any earlier one with its id."""
        self.remove_offline(run_id)
        written.rename(self.path / written.name)

    def remove_offline(self, run_id: str) -> None:
        for folder in self.path.glob(f"offline-run-*-{run_id}"):
            shutil.rmtree(folder)

    def summarised(self, online: bool) -> Path:
        """Returns the file that notes what the summary run shows, as numbers of which the first is the winner's."""
        return self.path / f"summary-{'online' if online else 'offline'}"
