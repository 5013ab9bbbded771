"""Unpacks what a release stored into the current folder, and moves its store to another database."""

import json
import shutil
from pathlib import Path

import optuna
import sqlalchemy as sql

from sweeper.store import schema
from sweeper.store.database import choose_url
from tests.support.commands import ROOT

HOME = "/tmp/sweeper-release"  # where the release ran


def unpack(name):
    """Returns what the release said of its studies."""
    shutil.unpack_archive(ROOT / f"tests/releases/{name}.tar.xz")
    said = Path("expected.json")
    return json.loads(said.read_text().replace(HOME, str(Path.cwd()))) if said.exists() else None


def move_store(url):
    """Row for row. Only a store beside its studies follows them when they move, so their new place is written in."""
    source, target = sql.create_engine("sqlite:///sweeps/sweeper.db"), sql.create_engine(choose_url(url))
    optuna.storages.RDBStorage(target.url.render_as_string(hide_password=False)).engine.dispose()
    schema.metadata.create_all(target)
    tables = sql.MetaData()
    tables.reflect(target)
    with source.connect() as old, target.begin() as new:
        for table in tables.sorted_tables:
            rows = [dict(row) for row in old.execute(sql.text(f"SELECT * FROM {table.name}")).mappings()]
            for row in rows if table.name == "sweeper_studies" else ():
                for place in ("/sweeps", "/model", ""):
                    row["body"] = row["body"].replace(f'"{HOME}{place}"', f'"{Path.cwd()}{place}"')
            new.execute(table.delete())
            if rows:
                new.execute(table.insert(), rows)
            if (key := table.autoincrement_column) is not None:
                last = sql.select(sql.func.max(key)).scalar_subquery()
                new.execute(sql.select(sql.func.setval(sql.func.pg_get_serial_sequence(table.name, key.name), last)))
    source.dispose()
    target.dispose()
    Path("sweeps/sweeper.db").unlink()
