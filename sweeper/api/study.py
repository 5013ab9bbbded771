"""A stored study: look at it, steer it, tidy it. Also while it runs."""

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.errors import InputError, RunError
from sweeper.protocol import Params
from sweeper.spec.loading import SpecSource, load_with_folder
from sweeper.spec.rules import point_fault
from sweeper.spec.settings import Spec
from sweeper.store import leases
from sweeper.store.database import Database, choose_url
from sweeper.store.records import DriverRecord, StudyRecord, TrialRecord
from sweeper.store.studies import StudyReader, StudyStore, list_studies, owner_of, require_study
from sweeper.store.views import Trial, count_states, ranked, seconds_left, view_of


def open_study(name: SpecSource, storage: str | None = None, *, overrides: Sequence[str] = ()) -> "Study":
    """`name` is a study's name, or its spec as a file or a dict."""
    if isinstance(name, Mapping) or Path(name).suffix.lower() in (".yaml", ".yml") or _is_spec_file(Path(name)):
        spec = load_with_folder(name, overrides, inputs=False)[0]
        return Study(require_study(Database(choose_url(storage, spec.storage, spec.output_dir)), spec.study))
    return Study(require_study(Database(choose_url(storage)), os.fspath(name)))


def _is_spec_file(path: Path) -> bool:
    return bool(path.suffix) and path.is_file()


def studies(storage: str | None = None) -> list["Study"]:
    return [Study(store) for store in list_studies(Database(choose_url(storage)))]


@dataclass(frozen=True)
class Snapshot:
    study: StudyRecord
    trials: list[TrialRecord]
    drivers: list[DriverRecord]  # the living ones

    @classmethod
    def of(cls, reader: StudyReader) -> "Snapshot":
        trials = reader.trials()
        drivers = leases.living(reader.drivers(), reader.now())
        for trial in trials:
            if trial.state == "running" and trial.owner not in {driver.id for driver in drivers}:
                trial.state, trial.reason = "paused", "its driver was lost"
        return cls(reader.study, trials, drivers)


class Study:
    def __init__(self, store: StudyStore) -> None:
        self.store = store
        self.name = store.name

    def __repr__(self) -> str:
        return f"Study({self.name!r}, storage={self.store.database.shown!r})"

    @property
    def argument(self) -> str:
        """How a command names this study."""
        return shlex.quote(self.name) + self.store.database.option

    def record(self) -> StudyRecord:
        with self.store.read() as reader:
            return reader.study

    def snapshot(self) -> Snapshot:
        with self.store.read() as reader:
            return Snapshot.of(reader)

    @property
    def spec(self) -> Spec:
        return self.record().spec

    def trials(self) -> list[Trial]:
        seen = self.snapshot()
        folder = seen.study.folder
        return [view_of(trial, folder) for trial in seen.trials]

    def best(self) -> Trial:
        seen = self.snapshot()
        if not (order := ranked(seen.study.spec, seen.trials)):
            raise RunError(f"No trial of {self.name} is complete yet. See: sweeper trials {self.argument}")
        return view_of(order[0], seen.study.folder)

    def verdict(self) -> dict[str, Any]:
        """How the best trial compares with the untuned model."""
        study, best = self.record(), self.best()
        metric = study.spec.sweep.metric
        untuned = (study.baseline or {}).get(metric)
        gain = (
            None
            if untuned is None or best.value is None
            else (best.value - untuned) * (1 if study.spec.maximize else -1)
        )
        return {"metric": metric, "baseline": study.baseline, "gain": gain}

    def status(self) -> dict[str, Any]:
        seen = self.snapshot()
        study, trials, spec = seen.study, seen.trials, seen.study.spec
        counts, best = count_states(trials), ranked(spec, trials)[:1]
        done = sum(not trial.is_open for trial in trials)
        finished = done == len(trials) >= study.target
        return {
            "study": self.name,
            "state": "finished" if finished else "running" if seen.drivers else "paused",
            "folder": str(study.folder.path),
            "storage": self.store.database.shown,
            "metric": spec.sweep.metric,
            "direction": spec.sweep.direction,
            "trials": max(study.target, len(trials)),
            "done": done,
            "states": counts,
            "baseline": study.baseline,
            "best": view_of(best[0], study.folder).to_dict() if best else None,
            "running": [view_of(trial, study.folder).to_dict() for trial in trials if trial.state == "running"],
            "drivers": [{"host": driver.host, "pid": driver.pid} for driver in seen.drivers],
            "seconds_left": None if finished else seconds_left(study, trials, max(1, counts["running"])),
        }

    def log_path(self, number: int, rank: int = 0) -> Path:
        with self.store.read() as reader:
            trial = reader.trial(number)
        if not 0 <= rank < (trial.world_size or 1):
            raise InputError(f"Trial {number} has ranks 0 to {(trial.world_size or 1) - 1}, not {rank}.")
        return reader.study.folder.trial(number).log(rank)

    def logs(self, number: int, rank: int = 0) -> str:
        path = self.log_path(number, rank)
        return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""

    def stop(self, number: int | None = None) -> bool:
        """Pauses the study, or ends one trial for good. False if there was nothing to stop."""
        with self.store.change() as change:
            if number is None:
                drivers = leases.living(change.drivers(), change.now())
                for driver in drivers:
                    driver.stop_requested = True
                    change.save_driver(driver)
                return bool(drivers)
            trial = change.trial(number)
            if not trial.is_open:
                return False
            trial.stop_requested = True
            if trial.state != "running":
                trial.state, trial.reason = "stopped", "stopped on request"
            change.save(trial)
            return True

    def enqueue(self, params: Params | None = None, /, **more: Any) -> int:
        """Adds a trial and returns its number. Names left out are sampled."""
        from sweeper.search.sampling import complete

        given = {**(params or {}), **more}
        with self.store.change() as change:
            spec = change.study.spec
            for name, value in given.items():
                if fault := point_fault(spec.search, name, value):
                    raise InputError(fault)
            return change.add(complete(spec, change.trials(), given)).number

    def retry(self, number: int) -> int:
        """Adds a new trial with an ended trial's values, and returns its number."""
        with self.store.change() as change:
            trial = change.trial(number)
            if trial.is_open:
                raise InputError(
                    f"Trial {number} is {trial.state} and will go on by itself. Only an ended one is retried."
                )
            return change.add(trial.params, retry_of=number).number

    def sync(self, say: Any = print) -> dict[str, Any]:
        """Brings W&B up to date from the store: the server if it can be reached, else the offline files."""
        from sweeper.tracking.wandb_link import WandbLink

        link = WandbLink(self.store.database, self.record(), say, task="sync")
        if not link.close(patience=60):
            busy = link.heard["busy"]
            raise RunError(
                f"{self.name} is running, and its driver keeps W&B up to date." if busy else "The sync failed."
            )
        return {
            "online": not link.heard["offline"],
            "uploaded": link.heard["uploaded"],
            "written": link.heard["written"],
        }

    def clean(self, keep_top: int | None = None) -> int:
        """Removes what ended trials left, weights beyond `keep_top`, and unused tokens. Returns the bytes freed."""
        from sweeper.driver import disk

        seen = self.snapshot()
        folder = seen.study.folder
        paths = [*disk.leftovers(folder, seen.trials), *disk.surplus_weights(seen.study, seen.trials, keep_top)]
        if not seen.drivers:
            paths += [path for path in folder.data.glob("*/") if path.name != seen.study.data]
            paths += [path for trial in seen.trials for path in folder.trial(trial.number).scratches()]
        freed = sum(file.stat().st_size for path in set(paths) for file in path.rglob("*") if file.is_file())
        disk.remove(paths)
        return freed

    def delete(self) -> None:
        """Removes the study from the store, and what it wrote from the disk. Runs in W&B stay."""
        with self.store.change() as change:
            if leases.living(change.drivers(), change.now()):
                raise InputError(f"{self.name} is running. Pause it first: sweeper stop {self.argument}")
            change.delete_study()
        folder = change.study.folder
        if owner_of(folder) == change.study.uid:
            for path in folder.own_paths():
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            if not any(folder.path.iterdir()):
                folder.path.rmdir()
