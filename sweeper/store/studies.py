"""Reads and changes studies. Each change is one transaction that holds the study's lock."""

import contextlib
import json
import operator
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, delete, exc, func, insert, select, update

from sweeper.errors import InputError, RunError, suggest
from sweeper.protocol.examples import Examples, Question
from sweeper.protocol.folders import StudyFolder, write_atomically
from sweeper.protocol.messages import Baseline, Params, Samples
from sweeper.spec.limits import Limits
from sweeper.spec.space import point_id
from sweeper.store import moving, places, schema
from sweeper.store.database import Database
from sweeper.store.records import DriverRecord, Point, StudyRecord, TrialRecord
from sweeper.store.schema import SAMPLES


def list_studies(database: Database) -> list["StudyStore"]:
    if not database.exists():
        return []
    with database.reading() as connection:
        rows = connection.execute(select(schema.studies.c.uid, schema.studies.c.name).order_by(schema.studies.c.name))
        return [StudyStore(database, *row) for row in rows]


def main_studies(database: Database) -> list["StudyStore"]:
    """Returns the studies that are no other's child."""
    return [store for store in list_studies(database) if "/" not in store.name]


def find_study(database: Database, name: str) -> "StudyStore | None":
    return next((store for store in list_studies(database) if store.name == name), None)


def require_study(database: Database, name: str) -> "StudyStore":
    if store := find_study(database, name):
        return store
    hint = suggest(name, (store.name for store in main_studies(database)))
    raise InputError(f"No study called {name} in {database.shown}. {hint or 'If it is elsewhere, pass --storage.'}")


def create_study(database: Database, study: StudyRecord) -> "StudyStore":
    """Stores a new study and returns it, or the one that another driver has just created under this name."""
    database.create()
    with contextlib.suppress(exc.IntegrityError), database.writing() as connection:
        connection.execute(insert(schema.studies).values(uid=study.uid, name=study.name, revision=0, body=""))
        database.mirror.create_study(connection, study)
        connection.execute(update(schema.studies).where(schema.studies.c.uid == study.uid).values(body=study.dumps()))
    return require_study(database, study.name)


def mark_folder(folder: StudyFolder, uid: str, format: int = schema.FORMAT) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    write_atomically(folder.marker, json.dumps({"uid": uid, "format": format}))


def folder_format(folder: StudyFolder) -> int:
    """Returns the format of a folder that has an owner. A format that is newer than this release is refused."""
    version = int(json.loads(folder.marker.read_text())["format"])
    schema.refuse_newer(version, folder.path)
    return version


def owner_of(folder: StudyFolder) -> str | None:
    """Returns the id of the study that has marked the folder as its own."""
    try:
        return str(json.loads(folder.marker.read_text())["uid"])
    except (OSError, ValueError, KeyError):
        return None


def _filled_fields(examples: Examples | None) -> dict[str, Any]:
    if examples is None:
        return {}
    return {key: value for key, value in examples.to_json().items() if value}


def _examples_text(examples: Examples | None) -> str | None:
    stored = _filled_fields(examples)
    return json.dumps(stored) if stored else None


@dataclass(frozen=True)
class EvalSet:
    """What is known of each eval example of a variant, once its untuned model has been measured."""

    targets: list[int]  # how many tokens its loss is summed over
    groups: list[int]  # a number that it shares with the examples of the same prompt


class StudyStore:
    """One study in a database. `read` and `change` each open a transaction on it."""

    def __init__(self, database: Database, uid: str, name: str, limits: Limits | None = None) -> None:
        self.database = database
        self.uid = uid
        self.name = name
        self.limits = limits  # what is read is judged by these in place of the stored ones, and no change sees them

    @property
    def argument(self) -> str:
        """Returns how a command names this study."""
        return shlex.quote(self.name) + self.database.option

    def with_limits(self, limits: Limits | None) -> "StudyStore":
        return StudyStore(self.database, self.uid, self.name, limits)

    @contextlib.contextmanager
    def read(self) -> Iterator["StudyReader"]:
        with self.database.reading() as connection:
            reader = StudyReader(self, connection)
            if self.limits is not None:
                written = {name: limit.model_dump(mode="json") for name, limit in self.limits.items()}
                reader.study.settings["sweep"]["limits"] = written
            yield reader

    @contextlib.contextmanager
    def change(self) -> Iterator["StudyChange"]:
        self.database.mirror  # noqa: B018 - opens a connection of its own, so not while we hold the lock
        with self.database.writing() as connection:
            table = schema.studies
            # Writing to the study's row takes its lock.
            connection.execute(update(table).where(table.c.uid == self.uid).values(revision=table.c.revision + 1))
            yield StudyChange(self, connection)


class StudyReader:
    def __init__(self, store: StudyStore, connection: Connection) -> None:
        self.database = store.database
        self.connection = connection
        self.uid = store.uid
        table = schema.studies
        row = connection.execute(select(table.c.revision, table.c.body).where(table.c.uid == store.uid)).first()
        if row is None:
            raise RunError(f"The study {store.name} was deleted.")
        self.revision: int = row.revision
        self.study = StudyRecord.loads(row.body)
        moving.follow(self.study, places.output_dir_of(self.study, self.database, self._is_in))

    def _is_in(self, output_dir: Path) -> bool:
        """Tells whether the output folder holds this study. A child study lies in its parent's folder."""
        folder = StudyFolder(output_dir / self.study.name.partition("/")[0])
        return owner_of(folder) == (self.study.parent or self.uid)

    def original_on_same_store(self) -> Path | None:
        """Returns the study's first folder, if this one is a copy of it that has no store of its own."""
        return places.original_on_same_store(self.study, self.database, self._is_in)

    def untuned(self, variant: str) -> Examples:
        """Returns the results of the untuned model of the variant with that key."""
        return self.examples(self.study.variant(variant).baseline_number, 0.0)

    def eval_set(self, variant: str) -> EvalSet:
        points = self.curve(self.study.variant(variant).baseline_number)
        if not points:
            return EvalSet(targets=[], groups=[])
        return EvalSet(targets=points[0]["targets"] or [], groups=points[0]["groups"] or [])

    def trials(self, changed_after: int = -1) -> list[TrialRecord]:
        table = schema.trials
        query = select(table.c.body).where(table.c.study == self.uid, table.c.revision > changed_after)
        trials = [TrialRecord.loads(body) for body in self.connection.scalars(query).all()]
        return sorted(trials, key=lambda trial: trial.number)

    def trial(self, number: int) -> TrialRecord:
        number = operator.index(number)  # the database's driver knows no NumPy integers
        body = None
        if 0 <= number < 2**31:
            body = self.connection.scalar(select(schema.trials.c.body).where(*self._trial(number)))
        if body is None:
            count = self.count()
            known = f"Its trials are 0 to {count - 1}." if count else "It has none yet."
            raise InputError(f"{self.study.name} has no trial {number}. {known}")
        return TrialRecord.loads(body)

    def count(self) -> int:
        last = self.connection.scalar(select(func.max(schema.trials.c.number)).where(schema.trials.c.study == self.uid))
        return 0 if last is None else int(last) + 1

    def _trial(self, number: int) -> tuple[Any, ...]:
        """Returns the conditions that select a trial's row."""
        return schema.trials.c.study == self.uid, schema.trials.c.number == number

    def _points(self, number: int) -> tuple[Any, ...]:
        """Returns the conditions that select the rows of a trial's curve."""
        return schema.points.c.study == self.uid, schema.points.c.number == number

    def curve(self, number: int, start: int = 0) -> list[dict[str, Any]]:
        table = schema.points
        query = select(table.c.body).where(*self._points(number), table.c.sequence >= start).order_by(table.c.sequence)
        return [json.loads(body) for body in self.connection.scalars(query)]

    def evaluations(self, number: int) -> dict[int, Point]:
        """Returns the points that hold results of single examples, by their place in the curve."""
        table = schema.points
        query = select(table.c.sequence, table.c.body, table.c.example_losses)
        rows = self.connection.execute(query.where(*self._points(number), table.c.example_losses.is_not(None)))
        return {
            place: Point(json.loads(body), Examples.from_json(json.loads(examples)))
            for place, body, examples in sorted(rows.all())
        }

    def examples(self, number: int, progress: float | None) -> Examples:
        """Returns the results of one of a trial's evaluations, with its sample answers."""
        merged: dict[str, Any] = {}
        for point in self.evaluations(number).values():
            if point.values["progress"] == progress:
                merged |= _filled_fields(point.examples)
        return Examples.from_json(merged)

    def questions(self, variant: str) -> list[Question]:
        number = self.study.variant(variant).questions_number
        return [Question.from_json(body) for body in self.curve(number)]

    def drivers(self, of_any_study: bool = False) -> list[DriverRecord]:
        query = select(schema.drivers.c.body)
        if not of_any_study:
            query = query.where(schema.drivers.c.study == self.uid)
        drivers = map(DriverRecord.loads, self.connection.scalars(query).all())
        return [driver for driver in drivers if not places.works_on_another_copy(driver, self.database.file)]

    def now(self) -> float:
        return self.database.now(self.connection)


class StudyChange(StudyReader):
    def save_study(self) -> None:
        self.connection.execute(
            update(schema.studies).where(schema.studies.c.uid == self.uid).values(body=self.study.dumps())
        )

    def save_space(self) -> None:
        """Saves the study after its search space has changed, with all that follows from the space."""
        trials = self.trials()
        self.database.mirror.set_space(self.connection, self.study, trials)
        self.save_constraints(trials)
        used_points = set()
        for variant in self.study.sound_variants:
            for trial in trials:
                if variant.space.keys() == trial.params.keys() and variant.admits(trial.params):
                    used_points.add(point_id(trial.params))
        self.study.spare = len(trials) - len(used_points)
        self.save_study()

    def save_constraints(self, trials: Sequence[TrialRecord]) -> None:
        self.database.mirror.set_constraints(self.connection, self.study, trials)

    def replace_trials(self, trials: Sequence[TrialRecord]) -> None:
        """Rewrites all trials. Optuna lets neither a direction nor an ended trial change, so its study is made anew."""
        mirror = self.database.mirror
        self.study.distributions = {}
        mirror.delete_study(self.connection, self.study)
        mirror.create_study(self.connection, self.study)
        mirror.set_space(self.connection, self.study, list(trials))
        for trial in trials:
            mirror.add(self.connection, self.study, trial)
            self.connection.execute(update(schema.trials).where(*self._trial(trial.number)).values(state="waiting"))
            self.save(trial)

    def save_baseline(self, baseline: Baseline, asked: int, variant: str) -> None:
        record = self.study.variant(variant)
        record.baseline = baseline.metrics
        record.untuned_asked = asked
        self.save_study()
        if self.study.settings["sweep"]["limits"]:  # one may be a change from these scores
            self.save_constraints(self.trials())
        values = {"progress": 0.0, "targets": baseline.example_targets, "groups": baseline.example_groups}
        examples = Examples.of(baseline.example_losses, baseline.details)
        self._replace_points(record.baseline_number, 0, [Point(values | baseline.metrics, examples)])

    def save_questions(self, questions: Sequence[Question], variant: str) -> None:
        """Stores a variant's questions. Fewer than are stored take none away, since there may be answers to them."""
        new = [question.to_json() for question in questions]
        number = self.study.variant(variant).questions_number
        if json.dumps(new) != json.dumps(self.curve(number)[: len(new)]):
            self._replace_points(number, 0, list(map(Point, new)))

    def save_samples(self, number: int, samples: Samples) -> None:
        point = Point({"progress": samples.progress}, Examples.of(None, samples.details))
        self.save_point(number, SAMPLES, point)

    def save_point(self, number: int, place: int, point: Point) -> None:
        self.connection.execute(delete(schema.points).where(*self._points(number), schema.points.c.sequence == place))
        self._insert_points(number, place, [point])

    def add(self, params: Params, **fields: Any) -> TrialRecord:
        variant = fields.setdefault("variant", self.study.spec.variant_key(params))
        trial = TrialRecord(self.count(), params, weight=self.study.weight_of(variant, params), **fields)
        self.database.mirror.add(self.connection, self.study, trial)
        self.connection.execute(insert(schema.trials).values(study=self.uid, number=trial.number, **self._row(trial)))
        return trial

    def save(self, trial: TrialRecord, new_points: Sequence[Point] = ()) -> None:
        """Saves a trial, with `new_points` as the end of its curve. Saving the same thing twice does no harm."""
        table = schema.trials
        its_row = self._trial(trial.number)
        if self.connection.scalar(select(table.c.state).where(*its_row)) != trial.state:
            self.database.mirror.change_state(self.connection, self.study, trial)
        if trial.value is not None and self.study.settings["sweep"]["limits"]:
            self.save_constraints([trial])
        metric = self.study.settings["sweep"]["metric"]
        evaluations = [point.values for point in new_points if metric in point.values]
        if trial.is_open and evaluations:
            self.database.mirror.report(self.connection, self.study, trial, evaluations)
        self.connection.execute(update(table).where(*its_row).values(**self._row(trial)))
        self._replace_points(trial.number, trial.points - len(new_points), new_points)

    def _row(self, trial: TrialRecord) -> dict[str, Any]:
        return {"state": trial.state, "revision": self.revision, "body": trial.dumps()}

    def _replace_points(self, number: int, start: int, points: Sequence[Point]) -> None:
        self.connection.execute(delete(schema.points).where(*self._points(number), schema.points.c.sequence >= start))
        self._insert_points(number, start, points)

    def _insert_points(self, number: int, start: int, points: Sequence[Point]) -> None:
        rows = [
            {
                "study": self.uid,
                "number": number,
                "sequence": sequence,
                "body": json.dumps(point.values),
                "example_losses": _examples_text(point.examples),
            }
            for sequence, point in enumerate(points, start)
        ]
        if rows:
            self.connection.execute(insert(schema.points), rows)

    def save_driver(self, driver: DriverRecord) -> None:
        driver.folder = driver.folder or str(self.study.folder.path)
        self.remove_driver(driver.id)
        self.connection.execute(insert(schema.drivers).values(study=self.uid, id=driver.id, body=driver.dumps()))

    def remove_driver(self, id: str) -> None:
        self.connection.execute(
            delete(schema.drivers).where(schema.drivers.c.study == self.uid, schema.drivers.c.id == id)
        )

    def _refuse_to_delete_the_original(self) -> None:
        """Raises for a copy that shares its original's store. A child study goes first, so it asks its parent."""
        name = self.study.name.partition("/")[0]
        main = StudyReader(StudyStore(self.database, self.study.parent or self.uid, name), self.connection)
        if original := main.original_on_same_store():
            raise InputError(
                f"{main.study.folder.path} is a copy of {original}, and both are one study in {self.database.shown}. "
                "Nothing was deleted, since the original would lose its results.\n"
                "  To be rid of the copy, remove its folder. To delete the study, run this in the original's project."
            )

    def delete_study(self) -> None:
        self._refuse_to_delete_the_original()
        self.database.mirror.delete_study(self.connection, self.study)
        for table in (schema.points, schema.trials, schema.drivers):
            self.connection.execute(delete(table).where(table.c.study == self.uid))
        self.connection.execute(delete(schema.studies).where(schema.studies.c.uid == self.uid))
