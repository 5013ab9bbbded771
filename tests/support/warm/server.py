"""Imports libraries once, and forks for each stub: `server.py LISTENING_DESCRIPTOR RECIPE`. See `__init__.py`."""

import fcntl
import gc
import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import sitecustomize


def import_libraries(recipe):
    """Returns the variables that the libraries set meanwhile."""
    before = dict(os.environ)
    gc.disable()
    sys.modules.update(dict.fromkeys(recipe["hidden"]))
    for name in recipe["imports"]:
        importlib.import_module(name)
    if "transformers" in sys.modules:  # it compiles a thousand patterns when it first loads a model
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    for name in recipe["hidden"]:
        del sys.modules[name]  # hiding them is up to sweeper
    gc.freeze()  # or each fork would copy every page that the collector visits
    gc.enable()
    sys.stdout.flush()
    return {name: value for name, value in os.environ.items() if name not in before}


def serve(listener):
    """Tells each stub how its fork ended. Returns only in a fork, with the connection to its stub."""
    forks = {}  # a descriptor that can be read once a fork has ended, to its id and its stub
    while True:
        ready, _, _ = select.select([sys.stdin, listener, *forks], [], [])
        if sys.stdin in ready:
            os._exit(0)
        for ended in forks.keys() & ready:
            pid, stub = forks.pop(ended)
            os.close(ended)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            for note in Path().glob(f"stub-*-fork-{pid}"):
                note.unlink()
            with stub, suppress(OSError):
                stub.sendall(f"{code}\n".encode())
        if listener in ready:
            stub, _ = listener.accept()
            pid = os.fork()
            if pid == 0:
                listener.close()
                for other, (_, other_stub) in forks.items():
                    os.close(other)
                    other_stub.close()
                return stub
            forks[os.pidfd_open(pid)] = (pid, stub)


def receive_request(stub):
    """Takes over the stub's standard streams, and returns what it asks for."""
    _, (*streams, lifeline), _, _ = socket.recv_fds(stub, 1, 4)
    die_when_closed(lifeline)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with stub.makefile() as lines:
        return json.loads(lines.readline())


def die_when_closed(pipe):
    """Has the kernel kill this process as the stub dies, and so before anyone can see that the stub has."""
    os.set_inheritable(pipe, False)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([pipe], [], [], 0)[0]:
        os._exit(1)


def take_stubs_place(request, set_by_libraries):
    os.setsid()
    os.chdir(request["folder"])
    os.umask(request["umask"])
    os.sched_setaffinity(0, request["cores"])
    os.environ.clear()
    os.environ.update(set_by_libraries | request["variables"])
    for limit, values in request["limits"]:
        resource.setrlimit(limit, values)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    os.getppid = lambda: parent_of(request["pid"])  # a rank leaves when its launcher has gone


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def reseed():
    """A new process draws other numbers than the last. Python's own `random` sees to that by itself."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def renew_media_folder():
    """W&B makes a temporary folder as it is imported, and removes it at exit. So each fork needs its own."""
    if media := sys.modules.get("wandb.sdk.data_types._private"):
        media.MEDIA_TMP.__init__("wandb-media")  # in place, since other modules have imported the object


def run(request):
    """Runs the module or the script as Python's command line does."""
    arguments = request["arguments"]
    is_module = arguments[0] == "-m"
    if "-P" not in request["flags"]:
        sys.path.insert(0, request["folder"] if is_module else str(Path(arguments[0]).resolve().parent))
    sys.orig_argv = [sys.executable, *request["flags"], *arguments]
    importlib.invalidate_caches()
    sitecustomize.run_next_sitecustomize()
    if is_module:
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    set_by_libraries = import_libraries(json.loads(sys.argv[2]))
    with serve(listener) as stub:
        request = receive_request(stub)
        Path(f"stub-{request['pid']}-fork-{os.getpid()}").touch()  # for `fork_of`
        take_stubs_place(request, set_by_libraries)
        stub.sendall(f"{os.getpid()}\n".encode())
    reseed()
    renew_media_folder()
    run(request)


if __name__ == "__main__":
    main()
