"""What a trial must do next, by the driver's decisions and the checkpoint clock."""

import enum
from collections.abc import Callable

from sweeper.client.channel import Channel
from sweeper.protocol.messages import Evaluation
from sweeper.training.ranks import Ranks


class Order(enum.IntEnum):
    GO_ON = 0
    CHECKPOINT = 1  # and go on
    PAUSE = 2  # checkpoint and leave
    STOP = 3
    COMPLETE = 4  # with the best weights so far

    @property
    def goes_on(self) -> bool:
        return self in (Order.GO_ON, Order.CHECKPOINT)

    @property
    def is_final(self) -> bool:
        """Whether the trial will never take another step, and so needs no checkpoint."""
        return self in (Order.STOP, Order.COMPLETE)


class Orders:
    """Only rank 0 reads decisions and clocks, and the others take its word. Otherwise the ranks could part ways."""

    def __init__(self, channel: Channel, ranks: Ranks, checkpoint_is_due: Callable[[], bool]) -> None:
        self.channel = channel
        self.ranks = ranks
        self.checkpoint_is_due = checkpoint_is_due

    def next(self) -> Order:
        """Returns the order after a step. Every rank must ask."""
        return Order(self.ranks.agree(self._read()))

    def after(self, evaluation: Evaluation, order: Order) -> Order:
        """Sends an evaluation and waits for the driver's decision. The `order` stands unless that ends the trial."""
        if self.ranks.is_first and not self.channel.report(evaluation):
            order = self._read()
        return Order(self.ranks.agree(order))

    def allow_going_on(self) -> bool:
        """Tells, by this rank's own reading, whether long work between steps may go on."""
        self.channel.pulse()
        return self._read() not in (Order.PAUSE, Order.STOP)

    def _read(self) -> Order:
        if not self.ranks.is_first:
            return Order.GO_ON
        decision = self.channel.decision()
        if decision.stop_at is not None and not decision.park:
            return Order.COMPLETE if decision.state == "complete" else Order.STOP
        if decision.pause or decision.park:
            return Order.PAUSE
        if self.checkpoint_is_due():
            return Order.CHECKPOINT
        return Order.GO_ON
