"""A stored study: look at it, steer it, tidy it. Also while it runs."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import URL

from sweeper import launchers, migrations
from sweeper.driver import disk
from sweeper.errors import InputError, RunError
from sweeper.protocol.messages import Params
from sweeper.results.verdict import Verdict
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
    busy_devices,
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
from sweeper.wording import Say


def open_study(name: "SpecSource | Study", storage: str | None = None, *, overrides: Overrides = ()) -> "Study":
    """Opens a stored study. `name` is its name, its spec as a file or a dict, or the study itself.

    Its trials are judged by the limits in `overrides`, or by those of the spec if they were edited since it was run.
    """
    if isinstance(name, Study):
        store = name.store
    elif isinstance(name, Mapping) or is_spec(name):
        return _open_by_spec(name, storage, overrides)
    else:
        store = _open_store(choose_url(storage), os.fspath(name))
    if overrides:
        limits = limits_from_overrides(Study(store).record(), overrides)
        if limits is not None:
            store = store.with_limits(limits)
    return Study(store, overrides=overrides)


def _open_by_spec(source: SpecSource, storage: str | None, overrides: Overrides) -> "Study":
    spec, _ = load_with_folder(source, overrides, inputs=False)
    store = _open_store(choose_url(storage, spec.storage, spec.output_dir), spec.study)
    limits = limits_from_spec(Study(store).record(), source, spec, overrides)
    return Study(store.with_limits(limits), given=spec)


def _open_store(url: URL, name: str) -> StudyStore:
    database = Database(url)
    migrations.migrate_store(database)
    store = require_study(database, name)
    migrations.migrate_folder(store)
    return store


def studies(storage: str | None = None) -> list["Study"]:
    """Returns the studies in a store, without their child studies."""
    database = Database(choose_url(storage))
    migrations.migrate_store(database)
    stores = main_studies(database)
    for store in stores:
        migrations.migrate_folder(store)
    return [Study(store) for store in stores]


@dataclass(frozen=True)
class Snapshot:
    """A study as one transaction saw it."""

    study: StudyRecord
    trials: list[TrialRecord]
    drivers: list[DriverRecord]  # the living ones

    @classmethod
    def of(cls, reader: StudyReader) -> "Snapshot":
        """Reads the study. A running trial whose driver is dead shows as paused."""
        trials = reader.trials()
        drivers = leases.living(reader.drivers(), reader.now())
        living_ids = {driver.id for driver in drivers}
        for trial in trials:
            if trial.state == "running" and trial.owner not in living_ids:
                trial.state = "paused"
                trial.reason = "its driver was lost"
        return cls(reader.study, trials, drivers)

    @property
    def winner(self) -> TrialRecord | None:
        return winner_of(self.study, self.trials)

    @property
    def state(self) -> Literal["finished", "running", "paused"]:
        if is_finished(self.study, self.trials):
            return "finished"
        if self.drivers:
            return "running"
        return "paused"


class Study:
    """A study in its store. Each method reads the store anew."""

    def __init__(self, store: StudyStore, given: Spec | None = None, overrides: Overrides = ()) -> None:
        self.store = store
        self.name = store.name
        self._given = given
        self._overrides = overrides

    def _as_given(self, stored: Spec) -> Spec:
        """Returns the spec that the study was opened with."""
        if self._overrides:
            spec, _ = load_with_folder(as_written(stored), self._overrides, inputs=False)
            return spec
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
        snapshot = self.snapshot()
        return [view_of(trial, snapshot.study) for trial in snapshot.trials]

    def trial(self, number: int) -> Trial:
        with self.store.read() as reader:
            return view_of(reader.trial(number), reader.study)

    def best(self, prefer: str | None = None, *, by: str | None = None) -> Trial:
        """Returns the complete trial with the best score, or the one that `confirm` chose.

        With `prefer`, it returns the best on that among the trials tied with the winner. It is a metric, `seconds`,
        `parameters` or `trainable_parameters`. With `by`, it returns the best within the limits on that metric, which
        is then its `value`.
        """
        if by and self._is_other_metric(by, prefer):
            trial = self.trial(self.judge(by=by).winner)
            return dataclasses.replace(trial, value=trial.scores[by])
        tied = self._tied(prefer)
        snapshot = self.snapshot()
        winner = self._winner(snapshot.study, snapshot.trials, prefer, tied)
        view = view_of(winner, snapshot.study)
        if view.weights is None:
            return dataclasses.replace(view, weights=_confirmed_weights(snapshot.study, winner.number))
        return view

    def _is_other_metric(self, by: str, prefer: str | None) -> bool:
        if prefer is not None:
            raise InputError("Give --by or --prefer, not both.")
        snapshot = self.snapshot()
        self._winner(snapshot.study, snapshot.trials)  # It raises if there is none.
        return by != snapshot.study.spec.sweep.metric

    def _winner(
        self, study: StudyRecord, trials: list[TrialRecord], prefer: str | None = None, tied: Sequence[int] = ()
    ) -> TrialRecord:
        winner = winner_of(study, trials)
        if winner is None:
            raise RunError(self._why_no_winner(study, trials))
        if prefer is None:
            return winner
        from sweeper.results.alternatives import preferred

        return preferred(study, [winner, *(trials[number] for number in tied)], prefer)

    def _why_no_winner(self, study: StudyRecord, trials: list[TrialRecord]) -> str:
        complete = ranked(study.spec, trials)
        if not complete:
            return f"No trial of {self.name} is complete yet. See: sweeper trials {self.argument}"
        return (
            f"Every complete trial of {self.name} is past a limit. The best is trial {complete[0].number}: "
            f"{past_limit(study, complete[0])}. Loosen sweep.limits, or search lower learning rates."
        )

    def _tied(self, prefer: str | None) -> list[int]:
        """Returns the numbers of the trials that `prefer` may choose over the winner."""
        if prefer is None:
            return []
        tied = self.judge().tied
        if tied is None:
            raise InputError(
                "--prefer chooses among tied trials, and ties are not known here: they take the built-in trainer and "
                "ten distinct eval prompts, or sweeper confirm."
            )
        return tied

    def verdict(self, prefer: str | None = None, *, by: str | None = None) -> dict[str, Any]:
        """Returns the winner's gain over the untuned model, the trials tied with it, and what to beware of."""
        return self.judge(prefer, by=by).to_json()

    def judge(self, prefer: str | None = None, *, by: str | None = None) -> Verdict:
        """Returns the same as `verdict`, as a typed record."""
        from sweeper.results.judging import verdict_by, verdict_on

        if by and self._is_other_metric(by, prefer):
            with self.store.read() as reader:
                return verdict_by(reader, reader.trials(), by)
        tied = self._tied(prefer)
        with self.store.read() as reader:
            trials = reader.trials()
            return verdict_on(reader, trials, self._winner(reader.study, trials, prefer, tied))

    def samples(self, *numbers: int, worst: int | None = None) -> list[dict[str, Any]]:
        """Returns the answers of those trials, or of the winner, beside the untuned model's.

        With `worst`, it returns only so many: those that the first trial did worst on.
        """
        with self.store.read() as reader:
            spec = reader.study.spec
            _require_answers(spec)
            if numbers:
                trials = [reader.trial(number) for number in numbers]
            else:
                trials = [self._winner(reader.study, reader.trials())]
            rows = answers.side_by_side(reader, trials)
        for trial in trials:
            if not rows or rows[0]["outputs"][str(trial.number)] is None:
                raise InputError(
                    f"Trial {trial.number} has no stored answers. Each evaluation keeps them if a metric is on "
                    "generated text; else only a complete trial does, unless sweep.generation.samples is 0."
                )
        if worst is None:
            return rows
        return answers.worst_first(rows, spec.objective, trials[0].number)[:worst]

    def report(self, path: str | os.PathLike[str]) -> None:
        """Writes the study as one HTML page."""
        page = self._report_page()
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(page, encoding="utf-8", errors="replace")

    def _report_page(self) -> str:
        from sweeper.results.report import render, sampling

        snapshot = self.snapshot()
        with self.store.read() as reader:
            steps = sampling.steps_of(reader, snapshot.trials, snapshot.winner)
        if snapshot.winner is None:
            return render(snapshot.study, snapshot.trials, None, None, steps=steps)
        best = self.best()
        verdict = self.judge()
        with self.store.read() as reader:
            samples = answers.most_changed_first(reader, snapshot.trials[best.number])
        return render(snapshot.study, snapshot.trials, best, verdict, samples, steps)

    def status(self) -> dict[str, Any]:
        """Returns how far the study is, as `status --json` prints it."""
        snapshot = self.snapshot()
        study = snapshot.study
        trials = snapshot.trials
        state = snapshot.state
        winner = snapshot.winner
        counts = count_states(trials)
        time_left = None
        if state != "finished":
            time_left = seconds_left(study, trials, max(1, counts["running"]))
        return {
            "study": self.name,
            "state": state,
            "folder": str(study.folder.path),
            "storage": self.store.database.shown,
            "metric": study.spec.sweep.metric,
            "direction": study.spec.sweep.direction,
            "trials": planned(study, trials),
            "done": sum(not trial.is_open for trial in trials),
            "parked": sum(trial.parked for trial in trials),
            **dataclasses.asdict(spending(study, trials)),
            "states": counts,
            "baseline": shown_variant(study, winner).baseline,
            "models": model_names(study.variants),
            "data": data_names(study.variants),
            "best": view_of(winner, study).to_dict() if winner else None,
            "running": [view_of(trial, study).to_dict() for trial in trials if trial.state == "running"],
            "devices": busy_devices(trials),
            "drivers": [{"host": driver.host, "pid": driver.pid} for driver in snapshot.drivers],
            "jobs": launchers.jobs_of(study.folder),
            "seconds_left": time_left,
        }

    def to_dataframe(self) -> Any:
        """Returns a pandas table with a row for each trial, and the columns of `trials --csv`."""
        import pandas

        from sweeper.results.spreadsheet import flat_rows

        return pandas.DataFrame(flat_rows(self.trials()))

    def to_optuna(self) -> Any:
        """Returns a copy in memory, as an `optuna.Study`, for its plots and its analyses."""
        mirror = self.store.database.mirror
        with self.store.read() as reader:
            if not mirror.has_study(reader.connection, reader.study):
                raise InputError(f"{self.name} was deleted through Optuna. to_dataframe() still has all its trials.")
            return mirror.copy_in_memory(reader.connection, reader.study, reader.trials())

    def _repr_html_(self) -> str:
        from sweeper.results.table import study_table

        snapshot = self.snapshot()
        return study_table(snapshot.study, snapshot.trials)

    def log_path(self, number: int, rank: int = 0) -> Path:
        with self.store.read() as reader:
            trial = reader.trial(number)
        ranks = trial.world_size or 1
        if not 0 <= rank < ranks:
            raise InputError(f"Trial {number} has ranks 0 to {ranks - 1}, not {rank}.")
        return reader.study.folder.trial(number).log(rank)

    def logs(self, number: int, rank: int = 0) -> str:
        """Returns what one rank of a trial has logged so far."""
        path = self.log_path(number, rank)
        if not path.exists():
            return ""
        return path.read_text(encoding="utf-8", errors="replace")

    def stop(self, number: int | None = None) -> bool:
        """Pauses the study, or ends one trial for good. Returns False if there was nothing to stop."""
        return bool(control.send(self.store, "stop", number))

    def enqueue(self, params: Params | None = None, /, **more: Any) -> int:
        """Adds a trial and returns its number. Names left out are sampled."""
        given = plain({**(params or {}), **more})
        space = self._as_given(self.spec).search
        return int(control.send(self.store, "enqueue", given, space=space))

    def retry(self, number: int) -> int:
        """Adds a new trial with an ended trial's values, and returns its number. It is never pruned."""
        return int(control.send(self.store, "retry", plain(number)))

    def sync(self, say: Say = print) -> dict[str, Any]:
        """Brings W&B up to date from the store: the server if it can be reached, else the offline files."""
        self.store.database.refuse_if_held()
        with self.store.change() as change:
            change.study.settings["wandb"] = self._as_given(change.study.spec).wandb.model_dump(mode="json")
            change.save_study()
        link = WandbLink(self.store.database, self.record(), say, task="sync")
        if not link.close(patience=60):
            if link.heard["busy"]:
                raise RunError(f"{self.name} is running, and its driver keeps W&B up to date.")
            raise RunError("The sync failed.")
        return {
            "online": not link.heard["offline"],
            "uploaded": link.heard["uploaded"],
            "written": link.heard["written"],
        }

    def winner_lost_by_clean(self, keep_top: int | None = None) -> int | None:
        """Returns the winner's number if `clean` would remove its weights. The stored limits' winner counts too."""
        snapshot = self.snapshot()
        removed = disk.surplus_weights(snapshot.study, snapshot.trials, keep_top)
        for study in (snapshot.study, self.as_stored().record()):
            winner = winner_of(study, snapshot.trials)
            if winner is not None and disk.weights_in_use(study.folder, winner, snapshot.trials) in removed:
                return winner.number
        return None

    def clean(self, keep_top: int | None = None) -> int:
        """Removes what ended trials left, weights beyond `keep_top`, and unused tokens. Returns the bytes freed."""
        snapshot = self.snapshot()
        folder = snapshot.study.folder
        paths = list(disk.leftovers(folder, snapshot.trials))
        paths += disk.surplus_weights(snapshot.study, snapshot.trials, keep_top)
        if not snapshot.drivers:
            paths += disk.unused_tokens(snapshot.study)
            for trial in snapshot.trials:
                paths += folder.trial(trial.number).scratches()
        freed = disk.size_of(paths)
        disk.remove(paths)
        return freed

    def delete(self) -> None:
        """Removes the study from the store, and what it wrote from the disk. Runs in W&B stay."""
        children = [store for store in list_studies(self.store.database) if store.name.startswith(f"{self.name}/")]
        for store in (self.store, *children):
            if Study(store).snapshot().drivers:
                raise InputError(f"{store.name} is running. Pause it first: sweeper stop {store.argument}")
        for child in children:
            with child.change() as change:
                change.delete_study()
        with self.store.change() as change:
            change.delete_study()
        if owner_of(change.study.folder) == change.study.uid:
            disk.remove_study_files(change.study.folder)


def _confirmed_weights(study: StudyRecord, number: int) -> str | None:
    """Returns the path of the weights that `confirm` kept for this trial, if it chose it and they are still there."""
    confirmed = study.confirmation
    if confirmed is None or confirmed.choice != number or not confirmed.weights:
        return None
    path = study.folder.path / confirmed.weights
    if not path.exists():
        return None
    return str(path)


def _require_answers(spec: Spec) -> None:
    if not spec.kind.knows_training:
        raise InputError("This study ran your own script, so sweeper has none of its answers.")
    if spec.train.task.has_head and not spec.most_answers:
        raise InputError("A reward model gives scores, and no answers.")
