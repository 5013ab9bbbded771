"""Sends a trial's events and reads the driver's decisions."""

import time

from sweeper.protocol import messages
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Alive, Decision, Evaluation, Event

# A driver answers within milliseconds. One that cannot must not hold the devices idle; its decision is read later.
DECISION_WAIT_SECONDS = 20.0


class Channel:
    """One rank's connection to the driver. Every rank reads decisions, but only the one that `speaks` writes events."""

    def __init__(self, folder: AttemptFolder, speaks: bool) -> None:
        self.folder = folder
        self.speaks = speaks
        self.reports = 0  # how many evaluations have been sent
        if speaks:  # A script may run several processes in turn, whose reports are numbered as one sequence.
            earlier = messages.read_events(folder.events, 0)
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
        """Returns the driver's latest decision, without waiting for one."""
        return messages.read(self.folder.decision, Decision) or Decision()

    def report(self, report: Evaluation, wait: bool = True) -> bool:
        """Sends an evaluation, and returns whether to go on. Without `wait`, the decisions so far say that."""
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
