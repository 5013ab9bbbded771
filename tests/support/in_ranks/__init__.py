"""Changes that a test makes inside the ranks of its study. Each is a module here, with a function `install`."""

from pathlib import Path

from tests.support import warm

HERE = Path(__file__).parent


def install(monkeypatch, *names):
    warm.add_to_python_path(monkeypatch, HERE)
    monkeypatch.setenv("IN_RANKS", " ".join(names), prepend=" ")
