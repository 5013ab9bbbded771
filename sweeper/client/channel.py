"""Sends a trial's events and reads the driver's verdicts."""

import time

from sweeper import protocol
from sweeper.protocol import AttemptFolder, Event, Report, Verdict

# A driver answers within milliseconds. One that cannot must not hold the devices idle; its verdict is read later.
VERDICT_WAIT_SECONDS = 20.0


class Channel:
    def __init__(self, folder: AttemptFolder, speaks: bool) -> None:
        """Only the rank that `speaks` writes events."""
        self.folder = folder
        self.speaks = speaks
        # A script may run several processes in turn; their reports are numbered as one sequence.
        earlier = protocol.read_events(folder.events, 0) if speaks else []
        self.reports = sum(isinstance(event, Report) for event, _ in earlier)

    def send(self, event: Event) -> None:
        if self.speaks:
            protocol.append(self.folder.events, event)

    def verdict(self) -> Verdict:
        return protocol.read(self.folder.verdict, Verdict) or Verdict()

    def report(self, report: Report, wait: bool = True) -> bool:
        """Sends an evaluation and says whether to go on. Without `wait`, by the verdicts so far."""
        self.send(report)
        self.reports += 1
        deadline = time.monotonic() + VERDICT_WAIT_SECONDS
        while True:
            verdict = self.verdict()
            if verdict.stop_at is not None and verdict.stop_at <= self.reports:
                return False
            if not wait or verdict.answered >= self.reports or time.monotonic() > deadline:
                return True
            time.sleep(0.005)
