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
        trial.state, trial.reason, trial.parked = "stopped", ON_REQUEST, False
    change.save(trial)
    return True


def enqueue(change: StudyChange, given: Params, space: Search | None = None) -> int:
    from sweeper.search.sampling import complete

    stored = change.study.spec
    space = stored.search if space is None or not stored.is_plain else space  # a new variant comes with `run`
    if set(space) != set(stored.search):
        raise InputError(f"{stored.study} searches {', '.join(stored.search)}, but this spec {', '.join(space)}.")
    spec = stored.with_settings({"search": space})
    given = settled_point(from_mapping({}), given, ("search",)) if spec.model else given
    if fault := point_fault(spec, given):
        raise InputError(fault[1])
    proposal = complete(spec, as_reported(spec, change.trials()), given, Context(Path(change.study.workdir)))
    point = proposal.params
    wider = {name: space[name] for name in space.keys() & point.keys() if point_fault(stored, {name: point[name]})}
    change.study.settings = stored.with_settings({"search": stored.search | wider}).model_dump(mode="json")
    change.save_space()
    return _add(change, point, enqueued=True, optuna_attrs=proposal.optuna_attrs)


def retry(change: StudyChange, number: int) -> int:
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
    if store.database.mailbox and store.database.holder():
        return store.database.mailbox.ask({"study": store.name, "method": method, "argument": argument})
    with store.change() as change:
        return _METHODS[method](change, argument, **options)


@contextlib.contextmanager
def serving(database: Database) -> Iterator[None]:
    """While a driver in a cluster's job uses SQLite, answers the commands that people type on the login node."""
    if database.mailbox is None or (job := launchers.this_job()) is None:
        yield
        return
    own = Database(database.url)  # for the mailbox's thread
    with database.mailbox.served(
        job, lambda ask: send(require_study(own, ask["study"]), ask["method"], ask["argument"])
    ):
        yield
