"""Connections and transactions. Whatever may pass, such as an outage or a lock, becomes `StoreUnavailable`."""

import contextlib
import functools
import os
import shlex
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sql
from sqlalchemy import exc

from sweeper.errors import InputError, StoreUnavailable, redact
from sweeper.store import schema
from sweeper.store.post import Post

if TYPE_CHECKING:
    from sweeper.store.mirror import Mirror

STORAGE_VARIABLE = "SWEEPER_STORAGE"
_SETUP_LOCK = 0x5377656570  # any constant: PostgreSQL's advisory locks are named by number


def choose_url(option: str | None, in_spec: str | None = None, output_dir: str = "sweeps") -> sql.URL:
    text = option or os.environ.get(STORAGE_VARIABLE) or in_spec or str(Path(output_dir) / "sweeper.db")
    if "://" not in text and "@" not in text and "password" not in text:
        url = sql.URL.create("sqlite", database=text)
    else:
        try:
            url = sql.make_url(text)
        except (exc.ArgumentError, ValueError):
            raise InputError(
                "The storage is not a URL such as sqlite:///sweeps.db or postgresql://user@host/db."
            ) from None
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    if "@" in (url.host or ""):
        raise InputError("The storage URL has a second @. In a password, write it as %40.")
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise InputError("An in-memory database would lose the study. Name a file: sqlite:///sweeps/sweeper.db")
        url = url.set(database=os.path.normpath(Path(url.database).expanduser().absolute()))
    return url


class Database:
    def __init__(self, url: sql.URL, patience: float = 60.0) -> None:
        """A call waits up to `patience` seconds for a lock."""
        self.url = url
        self.backend = url.get_backend_name()
        self.file = Path(url.database or "") if self.backend == "sqlite" else None
        self.shown = str(self.file) if self.file else redact(url.render_as_string(hide_password=True))
        self.patience = patience
        self.post = Post(self.file) if self.file else None
        self._current = False
        try:
            self.engine = sql.create_engine(url, **self._engine_options())
        except ImportError as error:
            extra = " Install sweeper's postgres extra." if self.backend == "postgresql" else ""
            raise InputError(f"{self.shown} needs the package {error.name or 'psycopg'}.{extra}") from None
        except exc.ArgumentError:
            raise InputError(f"{self.shown}: SQLAlchemy knows no database called {url.drivername}.") from None

    def _engine_options(self) -> dict[str, Any]:
        if self.file:
            return {"connect_args": {"timeout": 60}}
        limits = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 10, "keepalives_interval": 5}
        ours = {name: value for name, value in limits.items() if name not in self.url.query}
        return {"pool_pre_ping": True, "connect_args": ours if "psycopg" in self.url.drivername else {}}

    @property
    def option(self) -> str:
        """What to add to a command so that it finds this database."""
        return "" if self.url == choose_url(None) else f" --storage {shlex.quote(self.shown)}"

    def holder(self) -> str | None:
        """The other host, if one alone may open this SQLite file now."""
        return self.post.holder() if self.post else None

    def refuse_if_held(self) -> None:
        if host := self.holder():
            raise InputError(
                f"A Slurm job on {host} is using {self.shown}, and SQLite's locks are unsafe across hosts. "
                "Wait for it, give another study its own output_dir, or share PostgreSQL (--storage postgresql://...)."
            )

    @contextlib.contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        engine = self.engine
        if self.post and self.holder():  # replaced whole and never changed, so it needs no lock
            address = f"{self.post.copy.as_uri()}?immutable=1"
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

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause: BaseException | None = error  # Optuna wraps SQLAlchemy's errors in its own
            while cause is not None and not isinstance(cause, exc.SQLAlchemyError):
                cause = cause.__cause__
            if cause is None or isinstance(cause, exc.IntegrityError):
                raise
            self.engine.dispose()
            reason = redact(str(getattr(cause, "orig", None) or cause).strip().splitlines()[0])
            if "not a database" in reason:
                raise InputError(f"{self.shown} is not a SQLite database.") from None
            raise StoreUnavailable(f"Cannot use the database {self.shown}: {reason}") from None

    def exists(self) -> bool:
        """Whether it holds our tables. Those of an older release are migrated."""
        if not self._current and (self.file is None or self.file.exists()):
            with self.reading() as connection:
                version = schema.stored_format(connection, self.shown)
            if version is not None and version < schema.FORMAT:
                with self._setting_up(), self.writing() as connection:
                    schema.bring_up_to_date(connection, self.shown)
            self._current = version is not None
        return self._current

    def create(self) -> None:
        if self.file:
            self.file.parent.mkdir(parents=True, exist_ok=True)
        self.exists()  # refuses a newer format before anything is written
        with self._setting_up():
            self.mirror  # noqa: B018 - creates Optuna's tables
            with self.writing() as connection:
                schema.bring_up_to_date(connection, self.shown)

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Drivers that create the tables at the same time would crash each other."""
        if self.file:
            from filelock import FileLock

            with FileLock(f"{self.file}.lock"):
                yield
            return
        with self._translated(), self.engine.begin() as connection:
            if self.backend == "postgresql":
                connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_SETUP_LOCK)))
            yield

    @functools.cached_property
    def mirror(self) -> "Mirror":
        from sweeper.store.mirror import Mirror  # commands that only read never pay for importing Optuna

        self.refuse_if_held()
        with self._translated():
            return Mirror(self.url, self._engine_options())

    def now(self, connection: sql.Connection) -> float:
        """One clock for all hosts: the server's."""
        if self.backend == "postgresql":
            return float(connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())
        return time.time()

    def close(self) -> None:
        self.engine.dispose()
