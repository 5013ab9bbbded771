"""Runs first in every Python that the tests start. See `tests/support/warm/__init__.py`."""

import os
import sys
from importlib.machinery import PathFinder


def run_next_sitecustomize():
    """Runs the `sitecustomize` that this one hides, such as a test's own."""
    others = [folder for folder in sys.path if not __file__.startswith(folder + os.sep + "sitecustomize")]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec:
        exec(spec.loader.get_code("sitecustomize"), {"__name__": "sitecustomize", "__file__": spec.origin})


if "WARM_SERVERS" in os.environ:
    import warm_commands

    command = warm_commands.recognise(sys.orig_argv[1:])
    if command:
        import warm_stub

        warm_stub.stand_in(command)
if "WARM_SERVER" not in os.environ:  # a server leaves it to each fork
    run_next_sitecustomize()
