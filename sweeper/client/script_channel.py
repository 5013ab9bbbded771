"""Sends a script's reports. They wait for the driver only where it may stop the trial, and all ranks get one answer."""

import contextlib
import dataclasses
import sys
import time
from collections import Counter
from pathlib import Path

from sweeper.client.channel import DECISION_WAIT_SECONDS, Channel
from sweeper.protocol import messages
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Evaluation, Leaving, Request
from sweeper.protocol.stopping import NEARLY_DONE, divergence_reason, judged_fraction

# What the ranks agree to do after a report.
_GO = "go"
_STOP = "stop"
_LEAVE = "leave"  # stop, to go on later


class ScriptChannel(Channel):
    """The connection to the driver of one process of a user's script."""

    def __init__(self, folder: AttemptFolder, speaks: bool, has_peers: bool) -> None:
        super().__init__(folder, speaks)
        self.request = messages.read(folder.request, Request)
        self.has_peers = has_peers
        self.resumable = self.request is not None and self.request.resumable
        self.is_leaving = False  # whether the script was told to stop, and will go on later
        self._last_scored_progress = 0.0  # of the last report that had the ranked metric
        self._first_loss: float | None = None
        self._reports_by_progress: Counter[float] = Counter()

    def report_together(self, report: Evaluation) -> bool:
        """Sends an evaluation, and returns whether to go on. Every rank that calls this gets the same answer."""
        self._reports_by_progress[report.progress] += 1
        agreement = self.folder.answers / f"{report.progress!r}-{self._reports_by_progress[report.progress]}"
        is_decisive = self._may_be_stopped_by(report)
        if self.speaks:
            self._keep_weights(report)
            measured = dataclasses.replace(report, peak_memory_bytes=_peak_gpu_bytes())
            goes_on = self.report(measured, wait=is_decisive)
        else:
            if is_decisive:
                _wait_for(agreement)
            goes_on = self.decision().stop_at is None
        order = self._order(goes_on, report.progress)
        if self.has_peers:
            order = _agree(agreement, order)
        if order == _LEAVE:
            self._leave(report.progress)
        return order == _GO

    def pauses_at(self, step: int, progress: float) -> bool:
        """Returns whether to pause after this step. It is for ranks that meet at every step."""
        if self._is_asked_to_pause(progress):
            proposed = step
            if self.has_peers:  # The first to hear of the pause names a step that none has passed.
                proposed += 2
            agreed = int(_agree(self.folder.answers / "pause", str(proposed)))
            if step >= agreed:
                self._leave(progress)
        return self.is_leaving

    def _order(self, goes_on: bool, progress: float) -> str:
        if goes_on:
            if self._is_asked_to_pause(progress):
                return _LEAVE
            return _GO
        if self.decision().park:
            return _LEAVE
        return _STOP

    def _keep_weights(self, report: Evaluation) -> None:
        if self.request and self.request.metric and self.request.selection:
            from sweeper.client.keeping import keep_if_best  # only a study with limits waits for pydantic

            keep_if_best(self.folder.trial, report, self.request.metric, self.request.selection)

    def _is_asked_to_pause(self, progress: float) -> bool:
        return self.resumable and progress < NEARLY_DONE and self.decision().pause

    def _leave(self, progress: float) -> None:
        self.is_leaving = True
        self.send(Leaving(progress))

    def _may_be_stopped_by(self, report: Evaluation) -> bool:
        """Returns whether the driver may stop the trial at this report. It must see every report, in order."""
        if self.request is None or self.request.metric is None:
            return True
        metric = self.request.metric
        if metric not in report.metrics:
            metric = f"eval_{metric}"  # as a Trainer names it
        diverges = divergence_reason(metric, report.metrics, None, self._first_loss) is not None
        if self._first_loss is None:
            self._first_loss = report.metrics.get("eval_loss")
        if self.speaks and metric not in report.metrics:
            return diverges
        previous = self._last_scored_progress
        self._last_scored_progress = report.progress
        return diverges or judged_fraction(self.request.judged_at or (), previous, report.progress) is not None


def _peak_gpu_bytes() -> int | None:
    """Returns the most that torch has held on this process's GPU, or None if the script does not use one through it."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return None
    return int(cuda.max_memory_allocated())


def _wait_for(agreement: Path) -> None:
    """Waits for another rank's answer, a little longer than the rank that speaks waits for the driver."""
    deadline = time.monotonic() + DECISION_WAIT_SECONDS + 5
    while not agreement.is_symlink() and time.monotonic() < deadline:
        time.sleep(0.002)


def _agree(agreement: Path, proposal: str) -> str:
    """Returns the proposal of the first rank to get here, since ranks that part ways hang.

    It is kept as the target of a symbolic link, which is made whole, and only once.
    """
    with contextlib.suppress(OSError):
        agreement.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            agreement.symlink_to(proposal)
        return agreement.readlink().name
    return proposal
