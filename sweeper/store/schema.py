"""Our own tables, and their format version."""

import sqlalchemy as sql
from sqlalchemy import Column, Connection, Index, Integer, MetaData, String, Table, Text, exc

from sweeper.errors import InputError

FORMAT = 2  # of the store and of a study's folder. Each earlier one has its step in `migrations/`

BASELINE = -1  # the trial number under which the untuned model's losses are kept; the questions are one below
VARIANTS = -3  # from here down, those two for each variant
SAMPLES = -1  # the place, before a trial's curve, of its few sample answers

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
    Column("example_losses", _Long),  # an `Examples`
)
drivers = Table(
    "sweeper_drivers",
    metadata,
    Column("study", String(32), primary_key=True),
    Column("id", String(32), primary_key=True),
    Column("body", Text, nullable=False),
)

# The columns, ours and Optuna's, in which a user's names must be unique.
_NAMES = (("sweeper_studies", "name"), ("studies", "study_name"), ("trial_params", "param_name"))
_EXACT = ("utf8mb4_nopad_bin", "utf8mb4_0900_bin", "utf8mb4_bin")  # MariaDB's, MySQL 8's, and any older server's
_ALTER_DENIED = 1142


def stored_format(connection: Connection, where: str) -> int | None:
    if not sql.inspect(connection).has_table(formats.name):
        return None
    version = connection.scalar(sql.select(formats.c.version))
    if version is not None:
        refuse_newer(version, where)
    return version


def refuse_newer(version: int, where: object) -> None:
    if version > FORMAT:
        raise InputError(f"{where} has format {version}, and this sweeper reads up to {FORMAT}. Upgrade sweeper.")


def create_tables(connection: Connection, where: str) -> None:
    if stored_format(connection, where) is None:
        metadata.create_all(connection)
        connection.execute(sql.insert(formats).values(version=FORMAT))


def compare_names_exactly(connection: Connection) -> None:
    """Makes MySQL tell names apart by case, accents and trailing spaces, which it ignores by default.

    Every release can read the result, so this needs no new format.
    """
    offered = set(connection.scalars(sql.text("SELECT collation_name FROM information_schema.collations")))
    exact = next(name for name in _EXACT if name in offered)
    query = sql.text(
        "SELECT collation_name, character_maximum_length, is_nullable FROM information_schema.columns "
        "WHERE table_schema = DATABASE() AND table_name = :table AND column_name = :column"
    )
    for table, column in _NAMES:
        collation, length, nullable = connection.execute(query, {"table": table, "column": column}).one()
        if collation in _EXACT:
            continue
        null = "NULL" if nullable == "YES" else "NOT NULL"
        kind = f"VARCHAR({length}) CHARACTER SET utf8mb4 COLLATE {exact} {null}"
        try:
            connection.exec_driver_sql(f"ALTER TABLE {table} MODIFY {column} {kind}")
        except exc.DBAPIError as error:  # an account without that right can still run studies whose names differ more
            if error.orig is None or _ALTER_DENIED not in error.orig.args:
                raise
