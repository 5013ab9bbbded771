"""Starts ranks, drivers and tools from processes that have imported their libraries, which saves up to ten seconds.

sweeper knows nothing of this, and starts `python -m sweeper.training` as ever. These are the parts:

- `startup/sitecustomize.py` is on PYTHONPATH, so every Python runs it first.
- `startup/warm_commands.py` lists the commands that start warm, with their libraries. Any other starts as usual.
- `startup/warm_stub.py` turns such a command into a stub. The stub hands its arguments, variables, folder, standard
  streams and limits to a fork, passes signals on to it, and ends as it ends.
- `server.py` imports the libraries and sweeper's own modules, and forks once for each stub. It runs no model.
- `Servers`, below, lives in pytest. It starts a server for each set of libraries and of variables that they read
  as they are imported, when a stub first asks for one. No server or fork outlives pytest.

The process tree holds the stub, not the fork. A fork dies with its stub, but to suspend it takes `behind(stub)`. Its
memory is partly the server's. So a test of the process tree, of memory or of imports needs `@pytest.mark.cold`, under
which every process starts as it does for a user. `COLD_STARTS=1 pytest` does that for all tests.
"""

import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

HERE = Path(__file__).parent
ADDRESS_VARIABLE = "WARM_SERVERS"


def is_wanted():
    """A fork cannot use CUDA once its parent has, and bitsandbytes looks at the GPUs as it is imported."""
    return sys.platform == "linux" and not os.environ.get("COLD_STARTS") and not Path("/dev/nvidiactl").exists()


def add_to_python_path(monkeypatch, folder):
    """Lets the processes that a test starts import from `folder`, and run its `sitecustomize.py` if it has one."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)])))


def fork_of(process):
    """Returns the id of a stub's fork, or None if it has ended or the process is no stub."""
    if ADDRESS_VARIABLE not in os.environ:
        return None
    for note in Path(os.environ[ADDRESS_VARIABLE]).parent.glob(f"stub-{process.pid}-fork-*"):
        return int(note.name.rpartition("-")[2])
    return None


def behind(process):
    """Returns the process that does this one's work: its fork if it is a stub, and else itself."""
    return psutil.Process(fork_of(process) or process.pid)


class Servers(socketserver.UnixStreamServer):
    """Answers a stub's recipe with the address of the server that was started by that recipe."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="warm-"))
        self.addresses = {}
        self.processes = []
        super().__init__(str(self.folder / "servers"), _RecipeHandler)
        os.environ[ADDRESS_VARIABLE] = self.server_address
        paths = [str(HERE / "startup"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        threading.Thread(target=self.serve_forever, args=[0.1], daemon=True).start()

    def address_for(self, recipe):
        if recipe not in self.addresses:
            self.addresses[recipe] = self.start(json.loads(recipe))
        return self.addresses[recipe]

    def start(self, recipe):
        """Stubs can connect at once, and wait in the socket's queue while the server imports."""
        address = str(self.folder / str(len(self.processes)))
        with socket.socket(socket.AF_UNIX) as listener, Path(f"{address}.log").open("wb") as log:
            listener.bind(address)
            listener.listen()
            process = subprocess.Popen(
                [sys.executable, "-P", HERE / "server.py", str(listener.fileno()), json.dumps(recipe)],
                stdin=subprocess.PIPE,  # it closes even if pytest is killed, and the server then ends
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=recipe["variables"],
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self.processes.append(process)
        return address

    def close(self):
        self.shutdown()
        self.server_close()
        for process in self.processes:
            process.kill()
            process.communicate()
        shutil.rmtree(self.folder)


class _RecipeHandler(socketserver.StreamRequestHandler):
    def handle(self):
        recipe = self.rfile.readline()
        if recipe.endswith(b"\n"):  # or the stub was killed meanwhile
            self.request.send(self.server.address_for(recipe).encode())
