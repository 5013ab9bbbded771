"""Connections and transactions. Whatever may pass, such as an outage or a lock, becomes `StoreUnavailable`."""

import contextlib
import functools
import importlib.util
import os
import re
import shlex
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sql
from sqlalchemy import exc

from sweeper.errors import InputError, RunError, StoreUnavailable, SweeperError, redact
from sweeper.store import schema
from sweeper.store.mailbox import Mailbox
from sweeper.store.pools import pool_for

if TYPE_CHECKING:
    from sweeper.store.mirror import Mirror

STORAGE_VARIABLE = "SWEEPER_STORAGE"
_SETUP_LOCK = 0x5377656570  # any constant: PostgreSQL's advisory locks are named by number
_PSYCOPG_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 10, "keepalives_interval": 5}
_MYSQL = ("mysql", "mariadb")
_MYSQL_SETUP_LOCK = "CONCAT('sweeper:', LEFT(DATABASE(), 50))"  # its locks are named across the whole server
_URL_LIKE = re.compile(
    r":.*@|@.*:|(password|passwd|pwd)\s*[=:]|^\s*(postgres|mysql|mariadb|sqlite)[\w+]*(:|;?//)", re.I | re.S
)
# How SQLite, PostgreSQL and MySQL say that the database, or a table of ours, is not there.
_MISSING = re.compile(
    r"no such table: sweeper_|(database \".*|relation \"sweeper_\w+)\" does not exist"
    r"|Unknown database|\.sweeper_\w+' doesn't exist"
)


class StoreFull(StoreUnavailable):
    """The disk that holds a SQLite file has no room for a change."""


def choose_url(option: str | None, in_spec: str | None = None, output_dir: str = "sweeps") -> sql.URL:
    """Returns the database that the option, the environment or the spec names, or else the output folder's file."""
    text = option or os.environ.get(STORAGE_VARIABLE) or in_spec
    if not text:
        url = sql.URL.create("sqlite", database=str(Path(output_dir) / "sweeper.db"))
    elif _is_path(text):
        url = sql.URL.create("sqlite", database=text)
    else:
        url = _with_installed_driver(_parse(text))
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise InputError("An in-memory database would lose the study. Name a file: sqlite:///sweeps/sweeper.db")
        url = url.set(database=os.path.normpath(Path(url.database).expanduser().absolute()))
    return url


def _with_installed_driver(url: sql.URL) -> sql.URL:
    """Returns the URL with the Python package that sweeper's extras install, where it names none."""
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername in _MYSQL and not importlib.util.find_spec("MySQLdb"):
        return url.set(drivername=f"{url.drivername}+pymysql")
    return url


def _is_path(text: str) -> bool:
    """Tells whether the text names a file.

    What exists may have any name. The rest must not read as a mistyped URL, whose password would name a file.
    """
    if "://" in text:
        return False
    new = os.path.expanduser(text)  # noqa: PTH111 - Path would drop the second slash of postgresql//
    parts = new.split("/")
    for known in range(len(parts), 0, -1):
        if os.path.exists("/".join(parts[:known])):  # noqa: PTH110 - Path.exists can raise, and quote the name
            new = "/".join(parts[known:])
            break
    return not _URL_LIKE.search(new)


def _parse(text: str) -> sql.URL:
    """Parses a URL. No error here quotes the text, which may hold a password."""
    try:
        url = sql.make_url(text)
    except (exc.ArgumentError, ValueError):
        raise InputError(
            "The storage is not a URL such as sqlite:///sweeps.db or postgresql://user@host/db. "
            "If it names a new file, put sqlite:/// before it."
        ) from None
    # A password with a bare @, or after a third slash, would be shown as part of the host or the database's name.
    name = ""
    if url.database and url.get_backend_name() != "sqlite":
        name = url.database
    if "@" in (url.host or "") or (url.password and "@" in name and text.count("@") > 1):
        raise InputError("The storage URL has a second @. In a password, write it as %40.")
    if re.search(":.*@", name):
        raise InputError("The storage URL has its user after a third slash. Write postgresql://user@host/db.")
    return url


def _database_error_in(error: BaseException | None) -> exc.SQLAlchemyError | None:
    """Returns the first of SQLAlchemy's errors in a chain of causes. Optuna wraps them in its own."""
    while error is not None and not isinstance(error, exc.SQLAlchemyError):
        error = error.__cause__
    return error


class Database:
    def __init__(self, url: sql.URL, patience: float = 60.0) -> None:
        """A call waits up to `patience` seconds for a lock."""
        self.url = url
        self.backend = url.get_backend_name()
        self.patience = patience
        self.file: Path | None = None
        self.mailbox: Mailbox | None = None
        if self.backend == "sqlite":
            self.file = Path(url.database or "")
            self.mailbox = Mailbox(self.file)
            self.shown = str(self.file)
        else:
            public = url.difference_update_query(["passwd"])  # MySQL's other spelling, which `redact` does not know
            self.shown = redact(public.render_as_string(hide_password=True))
        self.output_dirs: dict[str, Path] = {}  # by a study's id, where its folder is looked for first
        self.opened_in: Path | None = None
        with contextlib.suppress(FileNotFoundError):  # the current folder may have been removed
            self.opened_in = Path.cwd()
        self._current = False  # whether it was seen to hold our tables, in today's format
        try:
            self._pool = pool_for(url, self._engine_options())
        except ImportError as error:
            extra = {"psycopg": "postgres", "pymysql": "mysql"}.get(url.get_driver_name())
            fix = f" Install sweeper's {extra} extra." if extra else ""
            raise InputError(f"{self.shown} needs the package {error.name or url.get_driver_name()}.{fix}") from None
        except exc.ArgumentError:
            raise InputError(f"{self.shown}: SQLAlchemy knows no database called {url.drivername}.") from None
        self.engine = self._pool.engine

    def _engine_options(self) -> dict[str, Any]:
        if self.file and self.url.get_driver_name() == "pysqlite":
            address = f"{self.file.absolute().as_uri()}?mode=rw"  # only `create` makes the file
            return {"creator": lambda: sqlite3.connect(address, uri=True, timeout=60, check_same_thread=False)}
        if self.file:
            return {"connect_args": {"timeout": 60}}
        timeouts = {}
        if "psycopg" in self.url.drivername:
            timeouts = {name: value for name, value in _PSYCOPG_TIMEOUTS.items() if name not in self.url.query}
        # Threads share the pool, and `create` holds two connections, so a limit could make them wait for each other.
        return {"pool_pre_ping": True, "max_overflow": -1, "connect_args": timeouts}

    @property
    def option(self) -> str:
        """Returns what to add to a command so that it finds this database."""
        if self.url == choose_url(None):
            return ""
        return f" --storage {shlex.quote(self.shown)}"

    def holder(self) -> str | None:
        """Returns the other host, if one alone may open this SQLite file now."""
        return self.mailbox.holder() if self.mailbox else None

    def refuse_if_held(self) -> None:
        if host := self.holder():
            raise InputError(
                f"A job on {host} is using {self.shown}, and SQLite's locks are unsafe across hosts. "
                "Wait for it, give another study its own output_dir, or share PostgreSQL (--storage postgresql://...)."
            )

    @contextlib.contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        engine = self.engine
        if self.mailbox and self.holder():  # replaced whole and never changed, so it needs no lock
            address = f"{self.mailbox.copy.as_uri()}?immutable=1"
            engine = sql.create_engine(
                "sqlite://", creator=lambda: sqlite3.connect(address, uri=True), poolclass=sql.NullPool
            )
        with self._translated(), engine.connect() as connection:
            if self.file:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {int(self.patience * 1000)}")
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sql.Connection]:
        self.refuse_if_held()
        with self._translated(), self.engine.begin() as connection:
            if self.file:  # never WAL, which is unsafe on a network filesystem
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {int(self.patience * 1000)}")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif self.backend == "postgresql":
                # The second limit frees the study's lock from a driver that froze while it held it.
                connection.exec_driver_sql(
                    f"SELECT set_config('lock_timeout', '{int(self.patience * 1000)}', true), "
                    "set_config('idle_in_transaction_session_timeout', '30000', true)"
                )
            yield connection

    def _gone(self) -> RunError:
        fate = "deleted or moved" if self.file else "dropped"
        return RunError(
            f"The database {self.shown} was {fate} while in use. "
            "Restore it and run the same command, or begin again under a new study name."
        )

    def _refuse_if_deleted(self) -> None:
        """Raises if the SQLite file is gone, since an open connection would go on reading it."""
        if self.file and self._current:
            with contextlib.suppress(OSError):  # any other trouble with the filesystem may pass
                try:
                    self.file.stat()
                except (FileNotFoundError, NotADirectoryError):
                    self.engine.dispose()
                    raise self._gone() from None

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        """Turns the database's errors into ours. An `IntegrityError` is left for the caller."""
        self._refuse_if_deleted()
        try:
            yield
        except Exception as error:
            cause = _database_error_in(error)
            if cause is None or isinstance(cause, exc.IntegrityError):
                raise
            self.engine.dispose()
            self._refuse_if_deleted()
            raise self._our_error(cause) from None

    def _our_error(self, cause: exc.SQLAlchemyError) -> SweeperError:
        original = getattr(cause, "orig", None)  # the error of the database's own Python package
        if self._current and _MISSING.search(str(original)):
            return self._gone()
        reason = redact(str(original or cause).strip().splitlines()[0])
        if "not a database" in reason:
            return InputError(f"{self.shown} is not a SQLite database.")
        message = f"Cannot use the database {self.shown}: {reason}"
        if getattr(original, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return StoreFull(message)
        return StoreUnavailable(message)

    def stored_format(self) -> int | None:
        """Returns the format of our tables, or None without any. One that is newer than this release is refused."""
        if self.file and not self.file.exists():
            return None
        with self.reading() as connection:
            return schema.stored_format(connection, self.shown)

    def exists(self) -> bool:
        """Tells whether it holds our tables."""
        if not self._current:
            version = self.stored_format()
            if version not in (None, schema.FORMAT):
                raise RunError(f"{self.shown} has format {version}. sweeper studies upgrades it.")
            self._current = version is not None
        return self._current

    def create(self) -> None:
        self._refuse_if_deleted()
        if self.file:
            self.file.parent.mkdir(parents=True, exist_ok=True)
        self.exists()  # refuses a newer format before anything is written
        with self.setting_up():
            if self.file and not self.file.exists():
                self.file.touch(0o644)  # as SQLite would
            self.mirror  # noqa: B018 - creates Optuna's tables
            with self.writing() as connection:
                schema.create_tables(connection, self.shown)
            if self.backend in _MYSQL:
                with self.writing() as connection:
                    schema.compare_names_exactly(connection)

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Holds the lock for creating tables. Drivers that did so at the same time would crash each other."""
        if self.file:
            from filelock import FileLock

            with FileLock(f"{self.file}.lock"):
                yield
            return
        with self._translated(), self.engine.begin() as connection:
            if self.backend == "postgresql":
                connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_SETUP_LOCK)))
            elif self.backend in _MYSQL:
                connection.detach()  # the lock lasts as long as the connection, so that must not return to the pool
                if not connection.exec_driver_sql(f"SELECT GET_LOCK({_MYSQL_SETUP_LOCK}, 600)").scalar():
                    raise StoreUnavailable(
                        f"Another driver has been setting up {self.shown} for ten minutes. End it, and try again."
                    )
            yield

    @functools.cached_property
    def mirror(self) -> "Mirror":
        from sweeper.store.mirror import Mirror  # commands that only read never pay for importing Optuna

        self.refuse_if_held()
        with self._translated():
            return Mirror(self.url, self._engine_options())

    def now(self, connection: sql.Connection) -> float:
        """Returns the time by a PostgreSQL server's clock, which is one for all hosts, or else by this host's."""
        if self.backend == "postgresql":
            return float(connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())
        return time.time()
