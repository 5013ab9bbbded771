"""Our own tables, their format version, and the migrations between versions."""

from collections.abc import Callable

from sqlalchemy import (
    Column,
    Connection,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    insert,
    inspect,
    select,
    update,
)

from sweeper.errors import InputError

# MIGRATIONS[n] takes a database from format n to n + 1.
MIGRATIONS: dict[int, Callable[[Connection], None]] = {}
FORMAT = 1

BASELINE = -1  # the trial number under which the untuned model's losses are kept

_Long = Text().with_variant(Text(2**32 - 1), "mysql", "mariadb")
metadata = MetaData()
formats = Table("sweeper_format", metadata, Column("version", Integer, primary_key=True, autoincrement=False))
studies = Table(
    "sweeper_studies",
    metadata,
    Column("uid", String(32), primary_key=True),
    Column("name", String(128), nullable=False, unique=True),
    Column("revision", Integer, nullable=False),  # counts the study's transactions
    Column("body", _Long, nullable=False),
)
trials = Table(
    "sweeper_trials",
    metadata,
    Column("study", String(32), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("state", String(16), nullable=False),
    Column("revision", Integer, nullable=False),  # the last transaction that changed it
    Column("body", _Long, nullable=False),
    Index("sweeper_trials_by_revision", "study", "revision"),
)
points = Table(
    "sweeper_points",
    metadata,
    Column("study", String(32), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("sequence", Integer, primary_key=True),
    Column("body", _Long, nullable=False),
    Column("example_losses", _Long),
)
drivers = Table(
    "sweeper_drivers",
    metadata,
    Column("study", String(32), primary_key=True),
    Column("id", String(32), primary_key=True),
    Column("body", Text, nullable=False),
)


def stored_format(connection: Connection, where: str) -> int | None:
    version = connection.scalar(select(formats.c.version)) if inspect(connection).has_table(formats.name) else None
    if version is not None and version > FORMAT:
        raise InputError(f"{where} has format {version}, and this sweeper reads up to {FORMAT}. Upgrade sweeper.")
    return version


def bring_up_to_date(connection: Connection, where: str) -> None:
    version = stored_format(connection, where)
    if version is None:
        metadata.create_all(connection)
        connection.execute(insert(formats).values(version=FORMAT))
        return
    for step in range(version, FORMAT):
        MIGRATIONS[step](connection)
        connection.execute(update(formats).values(version=step + 1))
