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
        runner = None
        while True:
            self.log_to_trial()
            request = messages.read(self.folder.request, Request)
            assert request is not None
            if runner is None:
                _trim_imports(request)
                if request.tool:
                    from sweeper.training.tools import score

                    return score.run(request, self.folder)
                from sweeper.training.runner import TrialRunner  # after the redirect, so that its chatter is logged

                runner = TrialRunner(request, self.fail)
            runner.run(request, self.folder)
            if not request.stay:
                return runner.ranks.barrier()
            # A long wait polls a file: a collective would time out.
            while (successor := messages.read(self.folder.successor, Successor)) is None:
                time.sleep(0.01)
            self.folder = AttemptFolder(Path(successor.attempt))

    def log_to_trial(self) -> None:
        with self.folder.trial.log(self.number).open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())

    def fail(self, error: BaseException) -> None:
        """Leaves at once, with no collective: the peers may be anywhere."""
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
    unused = ["wandb"] + ["deepspeed"] * (not STRATEGIES[request.spec["resources"]["strategy"]].zero_stage)
    if not request.spec["model"]["trust_remote_code"]:  # a model's own code may want anything
        unused += ["datasets", "pandas", "scipy", "sklearn"]
    for package in unused:
        imports.hide(package)


def _exit_with_launcher(ignores_sigterm: bool) -> None:
    """torchrun puts each rank in a session of its own, so nothing else tells a rank that it was killed.

    In a cluster, SIGTERM only warns of pre-emption. From torchrun itself, it means that another rank has crashed.
    """
    launcher = os.getppid()
    while os.getppid() == launcher:
        if not ignores_sigterm:
            time.sleep(0.5)
        elif (sent := signal.sigtimedwait([signal.SIGTERM], 0.5)) and sent.si_pid == launcher:
            break
    os._exit(1)


if __name__ == "__main__":
    rank = Rank()
    try:
        rank.serve()
    except Exception as error:
        rank.fail(error)
    os._exit(0)  # unwinding torch takes seconds, and all is on disk
