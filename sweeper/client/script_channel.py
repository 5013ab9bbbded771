"""A script's reports: they wait for the driver only where it may stop the trial, and all ranks get one answer."""

import contextlib
import time
from collections import Counter
from pathlib import Path

from sweeper.client.channel import DECISION_WAIT_SECONDS, Channel
from sweeper.protocol import messages
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Evaluation, Leaving, Request
from sweeper.protocol.stopping import NEARLY_DONE, divergence_reason, judged_fraction


class ScriptChannel(Channel):
    def __init__(self, folder: AttemptFolder, speaks: bool, has_peers: bool) -> None:
        super().__init__(folder, speaks)
        self.request = messages.read(folder.request, Request)
        self.has_peers = has_peers
        self.judged = 0.0  # the progress of the last report that had the objective
        self.first_loss: float | None = None
        self.made: Counter[float] = Counter()
        self.resumable = self.request is not None and self.request.resumable
        self.is_leaving = False  # to go on later

    def answer(self, report: Evaluation) -> bool:
        self.made[report.progress] += 1
        agreed = self.folder.answers / f"{report.progress!r}-{self.made[report.progress]}"
        is_decisive = self.is_decisive(report)
        if self.speaks:
            self.keep_weights(report)
            goes_on = self.report(report, wait=is_decisive)
        else:
            deadline = time.monotonic() + DECISION_WAIT_SECONDS + 5
            while is_decisive and not agreed.is_symlink() and time.monotonic() < deadline:
                time.sleep(0.002)
            goes_on = self.decision().stop_at is None
        if goes_on:
            order = "leave" if self.is_pausing(report.progress) else "go"
        else:
            order = "leave" if self.decision().park else "stop"
        order = _first_answer(agreed, order) if self.has_peers else order
        if order == "leave":
            self.leave(report.progress)
        return order == "go"

    def keep_weights(self, report: Evaluation) -> None:
        if self.request and self.request.metric and self.request.selection:
            from sweeper.client.keeping import keep_if_best  # only a study with limits waits for pydantic

            keep_if_best(self.folder.trial, report, self.request.metric, self.request.selection)

    def is_pausing(self, progress: float) -> bool:
        return self.resumable and progress < NEARLY_DONE and self.decision().pause

    def pauses_at(self, step: int, progress: float) -> bool:
        """For ranks that meet at every step. The first to hear of a pause names a step that none has passed."""
        agreed = self.folder.answers / "pause"
        if self.is_pausing(progress) and step >= int(_first_answer(agreed, str(step + 2 * self.has_peers))):
            self.leave(progress)
        return self.is_leaving

    def leave(self, progress: float) -> None:
        self.is_leaving = True
        self.send(Leaving(progress))

    def is_decisive(self, report: Evaluation) -> bool:
        request, metrics = self.request, report.metrics
        if request is None or request.metric is None:
            return True
        name = request.metric if request.metric in metrics else f"eval_{request.metric}"
        diverges = divergence_reason(name, metrics, None, self.first_loss) is not None
        self.first_loss = metrics.get("eval_loss") if self.first_loss is None else self.first_loss
        if self.speaks and name not in metrics:
            return diverges
        before, self.judged = self.judged, report.progress
        return diverges or judged_fraction(request.judged_at or (), before, report.progress) is not None


def _first_answer(link: Path, answer: str) -> str:
    """The first rank to get here answers for all: ranks that part ways hang. A link is made whole, and only once."""
    with contextlib.suppress(OSError):
        link.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(answer)
        return link.readlink().name
    return answer
