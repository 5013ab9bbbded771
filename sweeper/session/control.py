"""Changes a study that may be running: in its store, or through the driver that alone may open that store."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sweeper import launchers
from sweeper.driver.endings import ON_REQUEST
from sweeper.errors import InputError
from sweeper.protocol.messages import Params
from sweeper.search.ranking import as_reported
from sweeper.search.trials import Context
from sweeper.spec.loading.document import from_mapping
from sweeper.spec.loading.paths import settled_point
from sweeper.spec.loading.rules import point_fault
from sweeper.spec.space import Search
from sweeper.store import leases
from sweeper.store.database import Database
from sweeper.store.studies import StudyChange, StudyStore, require_study


def stop(change: StudyChange, number: int | None) -> bool:
    """Pauses the study, or ends trial `number` for good. Returns whether there was anything to stop."""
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
        trial.state = "stopped"
        trial.reason = ON_REQUEST
        trial.parked = False
    change.save(trial)
    return True


def enqueue(change: StudyChange, given: Params, space: Search | None = None) -> int:
    """Adds a trial with the `given` values, samples the rest from `space`, and returns the trial's number."""
    from sweeper.search.sampling import fill_in

    stored = change.study.spec
    if space is None or not stored.is_plain:  # a new variant comes with `run`
        space = stored.search
    if set(space) != set(stored.search):
        raise InputError(f"{stored.study} searches {', '.join(stored.search)}, but this spec {', '.join(space)}.")
    spec = stored.with_settings({"search": space})
    if spec.model:
        given = settled_point(from_mapping({}), given, ("search",))
    if fault := point_fault(spec, given):
        _, message = fault
        raise InputError(message)
    proposal = fill_in(spec, as_reported(spec, change.trials()), given, Context(Path(change.study.workdir)))
    _widen_search(change, space, proposal.params)
    return _add(change, proposal.params, enqueued=True, optuna_attrs=proposal.optuna_attrs)


def _widen_search(change: StudyChange, space: Search, point: Params) -> None:
    """Takes from `space` those dimensions in which the point lies outside the stored search."""
    stored = change.study.spec
    wider = {name: space[name] for name in space.keys() & point.keys() if point_fault(stored, {name: point[name]})}
    change.study.settings = stored.with_settings({"search": stored.search | wider}).model_dump(mode="json")
    change.save_space()


def retry(change: StudyChange, number: int) -> int:
    """Adds a trial with the values of an ended one, and returns its number."""
    trial = change.trial(number)
    if trial.is_open:
        raise InputError(f"Trial {number} is {trial.state} and will go on by itself. Only an ended one is retried.")
    return _add(change, trial.params, retry_of=trial.number, variant=trial.variant)


def _add(change: StudyChange, params: Params, **fields: Any) -> int:
    number = change.add(params, **fields).number
    change.save_space()  # a repeated point uses up none of a finite space
    return number


_METHODS: dict[str, Callable[..., int]] = {"stop": stop, "enqueue": enqueue, "retry": retry}


def send(store: StudyStore, method: str, argument: Any, **options: Any) -> Any:
    """Carries out `stop`, `enqueue` or `retry`, here or in the driver that holds the store."""
    if store.database.mailbox and store.database.holder():
        return store.database.mailbox.ask({"study": store.name, "method": method, "argument": argument})
    with store.change() as change:
        return _METHODS[method](change, argument, **options)


@contextlib.contextmanager
def serving(database: Database) -> Iterator[None]:
    """While a driver in a cluster's job uses SQLite, answers the commands that people type on the login node."""
    job = launchers.this_job()
    if database.mailbox is None or job is None:
        yield
        return
    thread_database = Database(database.url)  # the mailbox is served in another thread

    def answer(request: dict[str, Any]) -> Any:
        store = require_study(thread_database, request["study"])
        return send(store, request["method"], request["argument"])

    with database.mailbox.served(job, answer):
        yield
