"""`dashboard`: optuna-dashboard on a study's store, on loopback."""

from importlib.util import find_spec
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from sweeper.api.study import Study
from sweeper.errors import InputError
from sweeper.wording import Say

HOST = "127.0.0.1"


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True  # a browser keeps idle connections open


class _Quiet(WSGIRequestHandler):
    def log_message(self, *message: object) -> None:
        pass


def serve(study: Study, port: int, say: Say) -> None:
    if find_spec("optuna_dashboard") is None:
        raise InputError('The dashboard is an extra. In sweeper\'s folder, run: pip install ".[dashboard]"')
    import optuna_dashboard

    database = study.store.database
    database.refuse_if_held()
    application = optuna_dashboard.wsgi(database.url.render_as_string(hide_password=False))
    try:
        server = make_server(HOST, port, application, _Server, _Quiet)
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
    with server:
        say(f"http://{HOST}:{port}/dashboard/studies/{study.record().optuna_id}  (Ctrl-C ends it)")
        server.serve_forever()
