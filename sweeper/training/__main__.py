"""One rank of a worker: serves a trial, and perhaps the ones after it."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from sweeper import imports
from sweeper.protocol import messages
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import ATTEMPT_VARIABLE, Failure, Request, Successor
from sweeper.spec.strategies import STRATEGIES
from sweeper.training import failures


class Rank:
    def __init__(self) -> None:
        self.number = int(os.environ["RANK"])
        self.folder = AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE]))

    def serve(self) -> None:
        ignores_sigterm = signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
        if ignores_sigterm:  # before any thread starts, so that all inherit it
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_with_launcher, args=[ignores_sigterm], daemon=True).start()
        request = self.take_request()
        _trim_imports(request)
        # Imported only now, so that the libraries' chatter is logged and the hidden packages stay out.
        if request.tool:
            from sweeper.training.tools import score

            score.run(request, self.folder)
        else:
            self.serve_trials(request)

    def serve_trials(self, request: Request) -> None:
        from sweeper.training import memory
        from sweeper.training.loop import run_trial
        from sweeper.training.worker import Worker

        worker = Worker(request, self.fail)
        run_trial(worker, request, self.folder)
        while request.stay:
            worker.restore_base(request.activation_checkpointing)
            self.wait_for_successor()
            request = self.take_request()
            memory.reset_peak(worker.ranks.device)
            run_trial(worker, request, self.folder)
        worker.ranks.barrier()

    def take_request(self) -> Request:
        self.log_to_trial()
        request = messages.read(self.folder.request, Request)
        assert request is not None
        return request

    def wait_for_successor(self) -> None:
        """Polls a file, since a collective would time out in a long wait."""
        while (successor := messages.read(self.folder.successor, Successor)) is None:
            time.sleep(0.01)
        self.folder = AttemptFolder(Path(successor.attempt))

    def log_to_trial(self) -> None:
        with self.folder.trial.log(self.number).open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())

    def fail(self, error: BaseException) -> None:
        """Records the error and exits at once, with no collective: the peers may be anywhere."""
        with contextlib.suppress(OSError):
            traceback.print_exception(error)
            sys.stderr.flush()
        with contextlib.suppress(OSError):
            failure = Failure(self.number, failures.kind_of(error), failures.summary_of(error), time.time())
            messages.write(self.folder.failure(self.number), failure)
        os._exit(1)


def _trim_imports(request: Request) -> None:
    gc.disable()  # until the worker turns it on: importing makes millions of objects and no garbage
    assert request.spec is not None
    unused = ["wandb"]
    if not STRATEGIES[request.spec["resources"]["strategy"]].zero_stage:
        unused.append("deepspeed")
    if not request.spec["model"]["trust_remote_code"]:  # a model's own code may want anything
        unused += ["datasets", "pandas", "scipy", "sklearn"]
    for package in unused:
        imports.hide(package)


def _exit_with_launcher(ignores_sigterm: bool) -> None:
    """Ends this rank once its launcher is gone, or has sent it SIGTERM.

    torchrun puts each rank in a session of its own, so nothing else tells a rank that it was killed. In a cluster,
    SIGTERM only warns of pre-emption. From torchrun itself, it means that another rank has crashed.
    """
    launcher = os.getppid()
    while os.getppid() == launcher:
        if not ignores_sigterm:
            time.sleep(0.5)
            continue
        sent = signal.sigtimedwait([signal.SIGTERM], 0.5)
        if sent and sent.si_pid == launcher:
            break
    os._exit(1)


if __name__ == "__main__":
    rank = Rank()
    try:
        rank.serve()
    except Exception as error:
        rank.fail(error)
    os._exit(0)  # unwinding torch takes seconds, and all is on disk
