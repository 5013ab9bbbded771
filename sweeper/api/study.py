"""A stored study: look at it, steer it, tidy it. Also while it runs."""

import dataclasses
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import URL

from sweeper import launchers, migrations
from sweeper.driver import disk
from sweeper.errors import InputError, RunError
from sweeper.protocol.messages import Params
from sweeper.search.budget import is_finished, planned, seconds_left, spending
from sweeper.session import control
from sweeper.session.given_limits import limits_from_overrides, limits_from_spec
from sweeper.session.stored_spec import is_spec
from sweeper.spec.loading import Overrides, SpecSource, as_written, load_with_folder
from sweeper.spec.loading.document import plain
from sweeper.spec.settings import Spec
from sweeper.store import answers, leases
from sweeper.store.database import Database, choose_url
from sweeper.store.records import DriverRecord, StudyRecord, TrialRecord
from sweeper.store.studies import (
    StudyReader,
    StudyStore,
    list_studies,
    main_studies,
    owner_of,
    require_study,
)
from sweeper.store.views import (
    Trial,
    count_states,
    data_names,
    model_names,
    past_limit,
    ranked,
    shown_variant,
    view_of,
    winner_of,
)
from sweeper.tracking.wandb.link import WandbLink


def open_study(name: "SpecSource | Study", storage: str | None = None, *, overrides: Overrides = ()) -> "Study":
    """`name` is a study's name, its spec as a file or a dict, or the study itself.

    Its trials are judged by the limits in `overrides`, or by those of the spec if they were edited since it was run.
    """
    if isinstance(name, Study):
        store = name.store
    elif isinstance(name, Mapping) or is_spec(name):
        spec = load_with_folder(name, overrides, inputs=False)[0]
        store = _opened(choose_url(storage, spec.storage, spec.output_dir), spec.study)
        return Study(store.with_limits(limits_from_spec(Study(store).record(), name, spec, overrides)), spec)
    else:
        store = _opened(choose_url(storage), os.fspath(name))
    if overrides and (limits := limits_from_overrides(Study(store).record(), overrides)) is not None:
        store = store.with_limits(limits)
    return Study(store, overrides=overrides)


def _opened(url: URL, name: str) -> StudyStore:
    database = Database(url)
    migrations.migrate_store(database)
    store = require_study(database, name)
    migrations.migrate_folder(store)
    return store


def studies(storage: str | None = None) -> list["Study"]:
    database = Database(choose_url(storage))
    migrations.migrate_store(database)
    stores = main_studies(database)
    for store in stores:
        migrations.migrate_folder(store)
    return list(map(Study, stores))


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
    def __init__(self, store: StudyStore, given: Spec | None = None, overrides: Overrides = ()) -> None:
        self.store = store
        self.name = store.name
        self._given, self._overrides = given, overrides

    def _as_given(self, stored: Spec) -> Spec:
        """The spec that the study was opened with."""
        if self._overrides:
            return load_with_folder(as_written(stored), self._overrides, inputs=False)[0]
        return self._given or stored

    def as_stored(self) -> "Study":
        """Returns the study under the limits that it last ran with."""
        return Study(self.store.with_limits(None))

    def __repr__(self) -> str:
        return f"Study({self.name!r}, storage={self.store.database.shown!r})"

    @property
    def argument(self) -> str:
        """Returns how a command names this study."""
        return self.store.argument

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
        return [view_of(trial, seen.study) for trial in seen.trials]

    def trial(self, number: int) -> Trial:
        with self.store.read() as reader:
            return view_of(reader.trial(number), reader.study)

    def best(self, prefer: str | None = None) -> Trial:
        """The complete trial with the best score, or the one that `confirm` chose. Or of those tied with it, the best
        on `prefer`: a metric, `seconds`, `parameters` or `trainable_parameters`."""
        tied, seen = self._tied(prefer), self.snapshot()
        view = view_of(self._winner(seen.study, seen.trials, prefer, tied), seen.study)
        confirmed = seen.study.confirmation
        if view.weights is None and confirmed and confirmed.weights and confirmed.choice == view.number:
            path = seen.study.folder.path / confirmed.weights
            return dataclasses.replace(view, weights=str(path) if path.exists() else None)
        return view

    def _winner(
        self, study: StudyRecord, trials: list[TrialRecord], prefer: str | None = None, tied: Sequence[int] = ()
    ) -> TrialRecord:
        if (winner := winner_of(study, trials)) is None:
            for trial in ranked(study.spec, trials)[:1]:
                raise RunError(
                    f"Every complete trial of {self.name} is past a limit. The best is trial {trial.number}: "
                    f"{past_limit(study, trial)}. Loosen sweep.limits, or search lower learning rates."
                )
            raise RunError(f"No trial of {self.name} is complete yet. See: sweeper trials {self.argument}")
        if prefer is None:
            return winner
        from sweeper.results.alternatives import preferred

        return preferred(study, [winner, *(trials[number] for number in tied)], prefer)

    def _tied(self, prefer: str | None) -> list[int]:
        if (tied := [] if prefer is None else self.verdict()["tied"]) is None:
            raise InputError(
                "--prefer chooses among tied trials, and ties are not known here: they take the built-in trainer and "
                "ten distinct eval prompts, or sweeper confirm."
            )
        return tied

    def verdict(self, prefer: str | None = None) -> dict[str, Any]:
        """The winner's gain over the untuned model, the trials tied with it, and what to beware of."""
        from sweeper.results.verdict import verdict_on

        tied = self._tied(prefer)
        with self.store.read() as reader:
            trials = reader.trials()
            return verdict_on(reader, trials, self._winner(reader.study, trials, prefer, tied))

    def samples(self, *numbers: int, worst: int | None = None) -> list[dict[str, Any]]:
        """The answers of those trials, or of the winner, beside the untuned model's. `worst` is by the first trial."""
        with self.store.read() as reader:
            spec = reader.study.spec
            if not spec.kind.knows_training:
                raise InputError("This study ran your own script, so sweeper has none of its answers.")
            if spec.train.task.has_head and not spec.most_answers:
                raise InputError("A reward model gives scores, and no answers.")
            trials = [*map(reader.trial, numbers)] or [self._winner(reader.study, reader.trials())]
            rows = answers.side_by_side(reader, trials)
        if silent := [trial for trial in trials if not rows or rows[0]["outputs"][str(trial.number)] is None]:
            raise InputError(
                f"Trial {silent[0].number} has no stored answers. Each evaluation keeps them if a metric is on "
                "generated text; else only a complete trial does, unless sweep.generation.samples is 0."
            )
        return rows if worst is None else answers.worst_first(rows, spec.objective, trials[0].number)[:worst]

    def report(self, path: str | os.PathLike[str]) -> None:
        """Writes the study as one HTML page."""
        from sweeper.results.report import render

        seen = self.snapshot()
        best, verdict = (self.best(), self.verdict()) if winner_of(seen.study, seen.trials) else (None, None)
        with self.store.read() as reader:
            said = answers.most_changed_first(reader, seen.trials[best.number]) if best else []
            confusion = answers.confusion(reader, seen.trials[best.number]) if best else None
        page = render(seen.study, seen.trials, best, verdict, said, confusion)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(page, encoding="utf-8", errors="replace")

    def status(self) -> dict[str, Any]:
        seen = self.snapshot()
        study, trials, spec = seen.study, seen.trials, seen.study.spec
        counts, best = count_states(trials), winner_of(study, trials)
        done = sum(not trial.is_open for trial in trials)
        finished = is_finished(study, trials)
        return {
            "study": self.name,
            "state": "finished" if finished else "running" if seen.drivers else "paused",
            "folder": str(study.folder.path),
            "storage": self.store.database.shown,
            "metric": spec.sweep.metric,
            "direction": spec.sweep.direction,
            "trials": planned(study, trials),
            "done": done,
            "parked": sum(trial.parked for trial in trials),
            **spending(study, trials),
            "states": counts,
            "baseline": shown_variant(study, best).baseline,
            "models": model_names(study.variants),
            "data": data_names(study.variants),
            "best": view_of(best, study).to_dict() if best else None,
            "running": [view_of(trial, study).to_dict() for trial in trials if trial.state == "running"],
            "drivers": [{"host": driver.host, "pid": driver.pid} for driver in seen.drivers],
            "jobs": launchers.jobs_of(study.folder),
            "seconds_left": None if finished else seconds_left(study, trials, max(1, counts["running"])),
        }

    def to_dataframe(self) -> Any:
        """A pandas row for each trial, with the columns of `trials --csv`."""
        import pandas

        from sweeper.results.spreadsheet import flat_rows

        return pandas.DataFrame(flat_rows(self.trials()))

    def to_optuna(self) -> Any:
        """A copy in memory, as an `optuna.Study`, for its plots and its analyses."""
        mirror = self.store.database.mirror
        with self.store.read() as reader:
            if not mirror.has_study(reader.connection, reader.study):
                raise InputError(f"{self.name} was deleted through Optuna. to_dataframe() still has all its trials.")
            return mirror.copy_in_memory(reader.connection, reader.study, reader.trials())

    def _repr_html_(self) -> str:
        from sweeper.results.table import study_table

        seen = self.snapshot()
        return study_table(seen.study, seen.trials)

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
        return bool(control.send(self.store, "stop", number))

    def enqueue(self, params: Params | None = None, /, **more: Any) -> int:
        """Adds a trial and returns its number. Names left out are sampled."""
        given, space = plain({**(params or {}), **more}), self._as_given(self.spec).search
        return int(control.send(self.store, "enqueue", given, space=space))

    def retry(self, number: int) -> int:
        """Adds a new trial with an ended trial's values, and returns its number. It is never pruned."""
        return int(control.send(self.store, "retry", plain(number)))

    def sync(self, say: Any = print) -> dict[str, Any]:
        """Brings W&B up to date from the store: the server if it can be reached, else the offline files."""
        self.store.database.refuse_if_held()
        with self.store.change() as change:
            change.study.settings["wandb"] = self._as_given(change.study.spec).wandb.model_dump(mode="json")
            change.save_study()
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

    def winner_lost_by_clean(self, keep_top: int | None = None) -> int | None:
        """The winner's number, if `clean` would remove its weights. So too for the winner under the stored limits."""
        seen = self.snapshot()
        removed = disk.surplus_weights(seen.study, seen.trials, keep_top)
        stored = self.as_stored().record()
        for study in (seen.study, stored):
            if winner := winner_of(study, seen.trials):
                stand_ins = [trial.number for trial in seen.trials if trial.retry_of == winner.number]
                paths = [study.folder.trial(number).weights for number in (winner.number, *stand_ins)]
                if next((path for path in paths if path.exists()), None) in removed:
                    return winner.number
        return None

    def clean(self, keep_top: int | None = None) -> int:
        """Removes what ended trials left, weights beyond `keep_top`, and unused tokens. Returns the bytes freed."""
        seen = self.snapshot()
        folder = seen.study.folder
        paths = [*disk.leftovers(folder, seen.trials), *disk.surplus_weights(seen.study, seen.trials, keep_top)]
        if not seen.drivers:
            used = {seen.study.eval_rows}
            for variant in seen.study.variants:
                used |= {variant.data, *map(variant.loss_sets.get, seen.study.spec.metrics)}
            paths += [path for path in folder.data.glob("*/") if path.name not in used]
            paths += [path for trial in seen.trials for path in folder.trial(trial.number).scratches()]
        freed = disk.size_of(paths)
        disk.remove(paths)
        return freed

    def delete(self) -> None:
        """Removes the study from the store, and what it wrote from the disk. Runs in W&B stay."""
        children = [store for store in list_studies(self.store.database) if store.name.startswith(f"{self.name}/")]
        for store in (self.store, *children):
            if Study(store).snapshot().drivers:
                raise InputError(f"{store.name} is running. Pause it first: sweeper stop {Study(store).argument}")
        for store in (*children, self.store):
            with store.change() as change:
                change.delete_study()
        folder = change.study.folder
        if owner_of(folder) == change.study.uid:
            for path in folder.own_paths():
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            if not any(folder.path.iterdir()):
                folder.path.rmdir()
