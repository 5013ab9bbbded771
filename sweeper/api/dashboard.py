"""`dashboard`: optuna-dashboard on a study's store, on loopback and read-only."""

import json
from collections.abc import Iterable
from importlib.util import find_spec
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from sweeper.api.study import Study
from sweeper.errors import InputError
from sweeper.wording import Say

HOST = "127.0.0.1"


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True  # a browser keeps idle connections open


class _Quiet(WSGIRequestHandler):
    def log_message(self, *message: object) -> None:
        pass


def _read_only(application: WSGIApplication) -> WSGIApplication:
    """Refuses POST, PUT and DELETE, by which optuna-dashboard makes every change. It has no login or read-only mode."""

    def guarded(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if request["REQUEST_METHOD"] in ("GET", "HEAD"):
            return application(request, start_response)
        start_response("405 Method Not Allowed", [("Content-Type", "application/json"), ("Allow", "GET, HEAD")])
        reason = "This dashboard only reads. Change a study with sweeper's commands."
        return [json.dumps({"reason": reason}).encode()]  # the page shows `reason`

    return guarded


def serve(study: Study, port: int, say: Say) -> None:
    """Serves the dashboard until it is interrupted."""
    if find_spec("optuna_dashboard") is None:
        raise InputError('The dashboard is an extra. In sweeper\'s folder, run: pip install ".[dashboard]"')
    import optuna_dashboard

    database = study.store.database
    database.refuse_if_held()
    record = study.record()
    mirror = database.mirror
    with database.reading() as connection:
        if not mirror.has_study(connection, record):
            raise InputError(
                f"{study.name} was deleted through Optuna, so the dashboard has nothing to show. "
                f"sweeper still has all of it: sweeper report {study.argument}"
            )
    application = _read_only(optuna_dashboard.wsgi(database.url.render_as_string(hide_password=False)))
    try:
        server = make_server(HOST, port, application, _Server, _Quiet)
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
    with server:
        say(f"http://{HOST}:{port}/dashboard/studies/{record.optuna_id}  (Ctrl-C ends it)")
        server.serve_forever()
