"""While a driver in a Slurm job uses SQLite, serves the commands that people type on the login node."""

import contextlib
import json
import sqlite3
import threading
import time
from collections.abc import Iterator

from sweeper.api.study import Study
from sweeper.errors import SweeperError
from sweeper.protocol.folders import write_atomically
from sweeper.store import leases
from sweeper.store.database import Database
from sweeper.store.post import Post
from sweeper.store.studies import require_study


@contextlib.contextmanager
def relaying(database: Database) -> Iterator[None]:
    post, done = database.post, threading.Event()
    if post is None or leases.this_job() is None:
        yield
        return
    post.publish()
    post.hold()
    thread = threading.Thread(target=_serve, args=(Database(database.url), post, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(30)
        post.sign.unlink(missing_ok=True)


def _serve(database: Database, post: Post, done: threading.Event) -> None:
    next_copy = 0.0
    while not done.wait(0.5):
        with contextlib.suppress(OSError, sqlite3.Error):  # a view must not fail the study
            post.hold()
            replies = {}
            for request, reply in post.requests():
                try:
                    study = Study(require_study(database, request["study"]))
                    method = {"stop": study.stop, "enqueue": study.enqueue, "retry": study.retry}[request["method"]]
                    replies[reply] = {"result": method(request["argument"])}  # type: ignore[operator]
                except SweeperError as error:
                    replies[reply] = {"error": str(error)}
            if replies or time.monotonic() > next_copy:
                began = time.monotonic()
                post.publish()
                next_copy = began + max(1.0, 30 * (time.monotonic() - began))  # a large file is copied less often
            for reply, body in replies.items():
                write_atomically(reply, json.dumps(body))
