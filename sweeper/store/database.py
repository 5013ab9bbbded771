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

from sweeper.errors import InputError, RunError, StoreUnavailable, redact
from sweeper.store import schema
from sweeper.store.mailbox import Mailbox

if TYPE_CHECKING:
    from sweeper.store.mirror import Mirror

STORAGE_VARIABLE = "SWEEPER_STORAGE"
_SETUP_LOCK = 0x5377656570  # any constant: PostgreSQL's advisory locks are named by number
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
    text = option or os.environ.get(STORAGE_VARIABLE) or in_spec
    if not text or _is_path(text):
        url = sql.URL.create("sqlite", database=text or str(Path(output_dir) / "sweeper.db"))
    else:
        url = _parse(text)
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    if url.drivername in _MYSQL and not importlib.util.find_spec("MySQLdb"):
        url = url.set(drivername=f"{url.drivername}+pymysql")
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise InputError("An in-memory database would lose the study. Name a file: sqlite:///sweeps/sweeper.db")
        url = url.set(database=os.path.normpath(Path(url.database).expanduser().absolute()))
    return url


def _is_path(text: str) -> bool:
    """What exists may have any name. The rest must not read as a mistyped URL, whose password would name a file."""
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
    """No error here quotes the text, which may hold a password."""
    try:
        url = sql.make_url(text)
    except (exc.ArgumentError, ValueError):
        raise InputError(
            "The storage is not a URL such as sqlite:///sweeps.db or postgresql://user@host/db. "
            "If it names a new file, put sqlite:/// before it."
        ) from None
    # A password with a bare @, or after a third slash, would be shown as part of the host or the database's name.
    name = "" if url.get_backend_name() == "sqlite" else url.database or ""
    if "@" in (url.host or "") or (url.password and "@" in name and text.count("@") > 1):
        raise InputError("The storage URL has a second @. In a password, write it as %40.")
    if re.search(":.*@", name):
        raise InputError("The storage URL has its user after a third slash. Write postgresql://user@host/db.")
    return url


class Database:
    def __init__(self, url: sql.URL, patience: float = 60.0) -> None:
        """A call waits up to `patience` seconds for a lock."""
        self.url = url
        self.backend = url.get_backend_name()
        self.file = Path(url.database or "") if self.backend == "sqlite" else None
        public = url.difference_update_query(["passwd"])  # MySQL's other spelling, which `redact` does not know
        self.shown = str(self.file) if self.file else redact(public.render_as_string(hide_password=True))
        self.patience = patience
        self.mailbox = Mailbox(self.file) if self.file else None
        self.output_dirs: dict[str, Path] = {}  # by a study's id, where its folder is looked for first
        self.opened_in: Path | None = None
        with contextlib.suppress(FileNotFoundError):  # the current folder may have been removed
            self.opened_in = Path.cwd()
        self._current = False
        try:
            self.engine = sql.create_engine(url, **self._engine_options())
        except ImportError as error:
            extra = {"psycopg": "postgres", "pymysql": "mysql"}.get(url.get_driver_name())
            mend = f" Install sweeper's {extra} extra." if extra else ""
            raise InputError(f"{self.shown} needs the package {error.name or url.get_driver_name()}.{mend}") from None
        except exc.ArgumentError:
            raise InputError(f"{self.shown}: SQLAlchemy knows no database called {url.drivername}.") from None

    def _engine_options(self) -> dict[str, Any]:
        if self.file and self.url.get_driver_name() == "pysqlite":
            address = f"{self.file.absolute().as_uri()}?mode=rw"  # only `create` makes the file
            return {"creator": lambda: sqlite3.connect(address, uri=True, timeout=60, check_same_thread=False)}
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
        return RunError(
            f"The database {self.shown} was {'deleted or moved' if self.file else 'dropped'} while in use. "
            "Restore it and run the same command, or begin again under a new study name."
        )

    def _refuse_if_deleted(self) -> None:
        """An open connection would go on reading a deleted file."""
        if self.file and self._current:
            with contextlib.suppress(OSError):  # any other trouble with the filesystem may pass
                try:
                    self.file.stat()
                except (FileNotFoundError, NotADirectoryError):
                    self.engine.dispose()
                    raise self._gone() from None

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        self._refuse_if_deleted()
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
            self._refuse_if_deleted()
            if self._current and _MISSING.search(str(getattr(cause, "orig", ""))):
                raise self._gone() from None
            if "not a database" in reason:
                raise InputError(f"{self.shown} is not a SQLite database.") from None
            message = f"Cannot use the database {self.shown}: {reason}"
            if getattr(getattr(cause, "orig", None), "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise StoreFull(message) from None
            raise StoreUnavailable(message) from None

    def stored_format(self) -> int | None:
        """None if it does not hold our tables. A format that is newer than this release is refused."""
        if self.file and not self.file.exists():
            return None
        with self.reading() as connection:
            return schema.stored_format(connection, self.shown)

    def exists(self) -> bool:
        """Whether it holds our tables."""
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
        """Drivers that create the tables at the same time would crash each other."""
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
        """One clock for all hosts: the server's."""
        if self.backend == "postgresql":
            return float(connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())
        return time.time()

    def close(self) -> None:
        self.engine.dispose()
