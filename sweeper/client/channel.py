"""Sends a trial's events and reads the driver's decisions."""

import time

from sweeper.protocol import messages
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Alive, Decision, Evaluation, Event

# A driver answers within milliseconds. One that cannot must not hold the devices idle; its decision is read later.
DECISION_WAIT_SECONDS = 20.0


class Channel:
    def __init__(self, folder: AttemptFolder, speaks: bool) -> None:
        """Only the rank that `speaks` writes events."""
        self.folder = folder
        self.speaks = speaks
        # A script may run several processes in turn; their reports are numbered as one sequence.
        earlier = messages.read_events(folder.events, 0) if speaks else []
        self.reports = sum(isinstance(event, Evaluation) for event, _ in earlier)
        self.last_pulse = time.monotonic()

    def pulse(self) -> None:
        """Tells the driver, at most once a second, that work goes on."""
        if time.monotonic() - self.last_pulse > 1:
            self.last_pulse = time.monotonic()
            self.send(Alive())

    def send(self, event: Event) -> None:
        if self.speaks:
            messages.append(self.folder.events, event)

    def decision(self) -> Decision:
        return messages.read(self.folder.decision, Decision) or Decision()

    def report(self, report: Evaluation, wait: bool = True) -> bool:
        """Sends an evaluation and says whether to go on. Without `wait`, by the decisions so far."""
        self.send(report)
        self.reports += 1
        deadline = time.monotonic() + DECISION_WAIT_SECONDS
        while True:
            decision = self.decision()
            if decision.stop_at is not None and decision.stop_at <= self.reports:
                return False
            if not wait or decision.answered >= self.reports or time.monotonic() > deadline:
                return True
            time.sleep(0.005)
