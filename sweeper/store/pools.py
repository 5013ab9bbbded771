"""Keeps connections open only while a study that uses them is open.

SQLAlchemy's engine refers to itself, so its idle connections would wait for the garbage collector. A program that
polls a study would then use up a server's connections, and lock the drivers out.
"""

import os
import weakref
from typing import Any

import sqlalchemy as sql


class Pool:
    """Holds an engine, and closes its connections as soon as nothing holds this."""

    def __init__(self, url: sql.URL, engine_options: dict[str, Any]) -> None:
        self.engine = sql.create_engine(url, **engine_options)
        weakref.finalize(self, _close, self.engine, os.getpid())


def _close(engine: sql.Engine, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child would end its parent's connections
        engine.dispose()


_server_pools: weakref.WeakValueDictionary[tuple[int, sql.URL], Pool] = weakref.WeakValueDictionary()


def pool_for(url: sql.URL, engine_options: dict[str, Any]) -> Pool:
    """Returns this process's one pool for a server's database, or a new pool for a SQLite file."""
    pool = Pool(url, engine_options)  # connects only when it is used
    if url.get_backend_name() == "sqlite":  # an older connection would go on reading a file that was replaced
        return pool
    return _server_pools.setdefault((os.getpid(), url), pool)
