"""Keeps Optuna's own tables in step with ours, inside our transactions, for `optuna.load_study` and its dashboard.

Users may delete a study or end a trial through Optuna, and SQLite then gives the free ids to the next study. So a
stored id is checked before each use, and what is no longer ours is left alone. Our tables do not depend on Optuna's.
"""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import optuna
import sqlalchemy as sql
from optuna import distributions as dists
from optuna.study import StudyDirection
from optuna.trial import TrialState
from sqlalchemy import orm

from sweeper.errors import InputError
from sweeper.spec.space import Dimension, Range
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import constraints_of, scores_of

STEPS = 1_000_000  # an intermediate value's step is its progress in millionths

_STATES = {
    "waiting": TrialState.WAITING,
    "running": TrialState.RUNNING,
    "paused": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "failed": TrialState.FAIL,
}  # the other endings are PRUNED, so that they can never be Optuna's best trial
_NAMES = "study:metric_names"
_CONSTRAINT = "constraints:"  # begins the name of each of a trial's system attributes that is a constraint
_OWNER = "sweeper:uid"  # the system attribute that says whose study it is
_STUDIES = sql.table("studies", *map(sql.column, ("study_id", "study_name")))
_ATTRIBUTES = sql.table("study_system_attributes", *map(sql.column, ("study_id", "key", "value_json")))
_TRIALS = sql.table("trials", *map(sql.column, ("trial_id", "study_id", "number", "state")))
_TRIAL_ATTRIBUTES = sql.table("trial_system_attributes", *map(sql.column, ("trial_id", "key", "value_json")))
_PARAMS = sql.table("trial_params", *map(sql.column, ("trial_id", "param_name", "param_value", "distribution_json")))


class Mirror:
    def __init__(self, url: sql.URL, engine_options: dict[str, Any]) -> None:
        self.storage = optuna.storages.RDBStorage(url.render_as_string(hide_password=False), engine_options)
        self.storage.engine.dispose()

    @contextlib.contextmanager
    def _on(self, connection: sql.Connection) -> Iterator[optuna.storages.RDBStorage]:
        """Yields Optuna's storage inside our transaction.

        Optuna's commits then do nothing, and its rows and ours land together or not at all.
        """
        sessions = orm.sessionmaker(bind=connection, join_transaction_mode="rollback_only")
        self.storage.scoped_session = orm.scoped_session(sessions)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            yield self.storage
        finally:
            optuna.logging.set_verbosity(verbosity)

    def has_study(self, connection: sql.Connection, study: StudyRecord) -> bool:
        return connection.scalar(_own_study_id(study)) is not None

    def create_study(self, connection: sql.Connection, study: StudyRecord) -> None:
        objectives = study.spec.objectives
        directions = [StudyDirection[objective.direction.upper()] for objective in objectives]
        with self._on(connection) as storage:
            try:
                study.optuna_id = storage.create_new_study(directions, study.name)
                storage.set_study_system_attr(study.optuna_id, _OWNER, study.uid)
                if len(objectives) > 1:
                    metrics = [objective.metric for objective in objectives]
                    storage.set_study_system_attr(study.optuna_id, _NAMES, metrics)
            except optuna.exceptions.DuplicatedStudyError:
                raise InputError(
                    f"Another program's Optuna study is called {study.name}. Set study: to a new name."
                ) from None
        self.set_space(connection, study, [])

    def delete_study(self, connection: sql.Connection, study: StudyRecord) -> None:
        if self.has_study(connection, study):
            with self._on(connection) as storage:
                storage.delete_study(study.optuna_id)

    def set_space(self, connection: sql.Connection, study: StudyRecord, trials: list[TrialRecord]) -> None:
        """Gives each hyperparameter its distribution. Optuna allows one for a name, so earlier trials get it too."""
        space = study.spec.space
        tried_names = {name for trial in trials for name in trial.params}  # a variant may have been removed
        for name in {*space, *tried_names}:
            with_name = [trial for trial in trials if name in trial.params]
            distribution = _distribution(space.get(name, []), [trial.params[name] for trial in with_name])
            text = dists.distribution_to_json(distribution)
            if study.distributions.get(name) != text and with_name:
                _rewrite_param(connection, study, with_name, name, distribution)
            study.distributions[name] = text

    def add(self, connection: sql.Connection, study: StudyRecord, trial: TrialRecord) -> None:
        if not self.has_study(connection, study):
            return
        template = optuna.trial.create_trial(
            state=TrialState.WAITING,
            params={name: _as_choice(value) for name, value in trial.params.items()},
            distributions={
                name: dists.json_to_distribution(text)
                for name, text in study.distributions.items()
                if name in trial.params
            },
        )
        with self._on(connection) as storage:
            trial.optuna_id = storage.create_new_trial(study.optuna_id, template)

    def report(
        self,
        connection: sql.Connection,
        study: StudyRecord,
        trial: TrialRecord,
        evaluations: Iterable[Mapping[str, Any]],
    ) -> None:
        if not _may_change(connection, study, trial):
            return
        metric = study.settings["sweep"]["metric"]
        with self._on(connection) as storage:
            for evaluation in evaluations:
                step = round(evaluation["progress"] * STEPS)
                value = evaluation.get(metric)
                storage.set_trial_intermediate_value(trial.optuna_id, step, math.nan if value is None else value)

    def change_state(self, connection: sql.Connection, study: StudyRecord, trial: TrialRecord) -> None:
        if not _may_change(connection, study, trial):
            return
        if not trial.is_open:
            self.report(connection, study, trial, [point.to_json() for point in trial.history])
        with self._on(connection) as storage:
            if not trial.is_open:
                storage.set_trial_user_attr(trial.optuna_id, "state", trial.state)
            state = _STATES.get(trial.state, TrialState.PRUNED)
            storage.set_trial_state_values(trial.optuna_id, state, _objective_values(study, trial))

    def set_constraints(self, connection: sql.Connection, study: StudyRecord, trials: Sequence[TrialRecord]) -> None:
        """Writes the constraints of one trial, or of all of the study's, straight into Optuna's table.

        Limits and scores may change after a trial has ended, when Optuna's own calls refuse to touch it.
        """
        table = _TRIAL_ATTRIBUTES
        ours = _own_trials(study).with_only_columns(_TRIALS.c.trial_id)
        if len(trials) == 1:
            ours = ours.where(_TRIALS.c.trial_id == trials[0].optuna_id)
        connection.execute(table.delete().where(table.c.key.startswith(_CONSTRAINT), table.c.trial_id.in_(ours)))
        known = set(connection.scalars(ours))
        rows = [
            {"trial_id": trial.optuna_id, "key": _CONSTRAINT + name, "value_json": json.dumps(excess)}
            for trial in trials
            if trial.optuna_id in known
            for name, excess in constraints_of(study, trial).items()
        ]
        if rows:
            connection.execute(table.insert(), rows)

    def copy_in_memory(self, connection: sql.Connection, study: StudyRecord, trials: list[TrialRecord]) -> optuna.Study:
        """Returns a copy of Optuna's study, with the limits of `study`, which may be newer than the stored ones."""
        constraints = {trial.optuna_id: constraints_of(study, trial) for trial in trials}
        memory = optuna.storages.InMemoryStorage()
        with self._on(connection) as storage:
            copy_id = memory.create_new_study(storage.get_study_directions(study.optuna_id), study.name)
            for key, value in storage.get_study_system_attrs(study.optuna_id).items():
                memory.set_study_system_attr(copy_id, key, value)
            for key, value in storage.get_study_user_attrs(study.optuna_id).items():
                memory.set_study_user_attr(copy_id, key, value)
            numbers = sql.select(_TRIALS.c.number, _TRIALS.c.trial_id).where(_TRIALS.c.study_id == study.optuna_id)
            ids = {row.number: row.trial_id for row in connection.execute(numbers)}
            for optuna_trial in storage.get_all_trials(study.optuna_id):
                _replace_constraints(optuna_trial, constraints.get(ids[optuna_trial.number], {}))
                memory.create_new_trial(copy_id, optuna_trial)
        return optuna.load_study(study_name=study.name, storage=memory)


def _own_study_id(study: StudyRecord) -> sql.Select[Any]:
    """Selects the study's stored id, if that still is this study. A renamed copy keeps the owner, but not the name."""
    return sql.select(_STUDIES.c.study_id).where(
        _STUDIES.c.study_id == study.optuna_id,
        _STUDIES.c.study_name == study.name,
        _ATTRIBUTES.c.study_id == _STUDIES.c.study_id,
        _ATTRIBUTES.c.key == _OWNER,
        _ATTRIBUTES.c.value_json == json.dumps(study.uid),
    )


def _own_trials(study: StudyRecord) -> sql.Select[Any]:
    """Selects the states of the study's trials."""
    return sql.select(_TRIALS.c.state).where(_TRIALS.c.study_id == _own_study_id(study).scalar_subquery())


def _may_change(connection: sql.Connection, study: StudyRecord, trial: TrialRecord) -> bool:
    """Tells whether the stored id is still a trial of this study, and one that has not ended in Optuna."""
    state = connection.scalar(_own_trials(study).where(_TRIALS.c.trial_id == trial.optuna_id))
    return state in (TrialState.WAITING.name, TrialState.RUNNING.name)


def _rewrite_param(
    connection: sql.Connection,
    study: StudyRecord,
    trials: Sequence[TrialRecord],
    name: str,
    distribution: dists.BaseDistribution,
) -> None:
    """Stores the trials' values of one hyperparameter anew, under another distribution."""
    change = _PARAMS.update().where(
        _PARAMS.c.trial_id == sql.bindparam("id"),
        _PARAMS.c.param_name == name,
        _own_trials(study).where(_TRIALS.c.trial_id == _PARAMS.c.trial_id).exists(),
    )
    text = dists.distribution_to_json(distribution)
    rows = [
        {"id": trial.optuna_id, "value": distribution.to_internal_repr(_as_choice(trial.params[name]))}
        for trial in trials
    ]
    connection.execute(change.values(param_value=sql.bindparam("value"), distribution_json=text), rows)


def _replace_constraints(trial: optuna.trial.FrozenTrial, constraints: Mapping[str, float]) -> None:
    trial.system_attrs = {key: value for key, value in trial.system_attrs.items() if not key.startswith(_CONSTRAINT)}
    for name, excess in constraints.items():
        trial.set_constraint(name, excess)


def _objective_values(study: StudyRecord, trial: TrialRecord) -> list[float] | None:
    """Returns the value of every objective, as Optuna wants. One that a script did not report is the worst."""
    if trial.value is None:
        return None
    values = [trial.value]
    if study.settings["sweep"]["other_metrics"]:  # most studies have none, and need not validate their spec
        for objective in study.spec.objectives[1:]:
            cost = objective.rank(scores_of(trial))[0]
            values.append(objective.score(cost))
    return values


def _as_choice(value: Any) -> Any:
    """Returns a hyperparameter's value in a type that Optuna can store."""
    return json.dumps(value) if isinstance(value, list | dict) else value


def _distribution(dimension: Dimension, past: Iterable[Any]) -> dists.BaseDistribution:
    """Returns the dimension, widened to hold every value tried so far."""
    if not isinstance(dimension, Range):
        choices = [_as_choice(value) for value in (*dimension, *past)]
        return dists.CategoricalDistribution(list(dict.fromkeys(choices)))
    numbers = [dimension.low, dimension.high, *past]
    if not all(isinstance(number, int | float) for number in numbers):
        raise InputError("A name whose earlier choices were not numbers cannot become a range. Keep it a list.")
    low = min(numbers)
    high = max(numbers)
    log = dimension.log and low > 0
    if dimension.integer and not any(number % 1 for number in numbers):
        return dists.IntDistribution(int(low), int(high), log=log)
    return dists.FloatDistribution(low, high, log=log)
