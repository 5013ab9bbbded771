"""When a trial writes a checkpoint, and which older files then go. The engine knows the checkpoint's own files."""

import time
from pathlib import Path

from sweeper.client.channel import Channel
from sweeper.protocol.folders import AttemptFolder, CheckpointFolder
from sweeper.protocol.messages import Checkpoint, Request
from sweeper.training.evaluation.best import BestWeights
from sweeper.training.modeling import saving
from sweeper.training.orders import Order
from sweeper.training.ranks import Ranks
from sweeper.training.state import TrialState, check_checkpoint
from sweeper.training.trial import Trial


def starting_state(request: Request, folder: AttemptFolder, ranks: Ranks) -> TrialState:
    """Returns a new trial's state, or that of the request's checkpoint once it is known to be whole."""
    if not request.checkpoint:
        return TrialState()
    checkpoint = folder.trial.path / request.checkpoint
    best_weights = request.saved.weights if request.saved else None
    with ranks.first_alone() as is_first:
        if is_first:
            check_checkpoint(checkpoint, folder.trial.path, best_weights)
    state = TrialState.load(checkpoint)
    state.best_weights = best_weights or state.best_weights
    return state


def checkpoint_interval(asked_seconds: float, cost_seconds: float) -> float:
    """Returns the seconds between checkpoints. Slow ones are spaced out so as to take a twentieth of the time."""
    if cost_seconds > 5:
        return max(asked_seconds, 19 * cost_seconds)
    return asked_seconds


class Checkpoints:
    """A trial has one checkpoint at a time. The old one goes only once the driver has been told of the new one."""

    def __init__(self, trial: Trial, channel: Channel, best: BestWeights) -> None:
        self.trial = trial
        self.channel = channel
        self.best = best
        self.resumed_unevaluated = False
        self.cost_seconds = 0.0
        if saved := trial.request.saved:
            self.resumed_unevaluated = saved.unevaluated
            self.cost_seconds = saved.cost or 0.0
        self.interval_seconds = trial.settings.sweep.checkpoint_every
        self.saved_at = time.monotonic()
        self.latest = trial.request.checkpoint  # relative to the trial's folder
        self.latest_step = trial.state.step if self.latest else None

    def load(self) -> None:
        trial = self.trial
        trial.engine.load_checkpoint(trial.folder.trial.path / str(self.latest), gathered=trial.state.gathered)
        trial.state.gathered = False  # the next checkpoint is written in shards

    def restart_clock(self) -> None:
        self.saved_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= self.interval_seconds

    def is_of_this_step(self) -> bool:
        return self.latest_step == self.trial.state.step

    def answers_file(self) -> Path | None:
        """Returns where this step's generated answers are kept, if it has a checkpoint."""
        if not self.is_of_this_step():
            return None
        return CheckpointFolder(self.trial.folder.trial.path / str(self.latest)).answers

    def save_before_evaluating(self) -> None:
        """Saves if the evaluation will generate, so that a kill there costs no training. Slow saves stay spaced out."""
        if self.is_of_this_step():
            return
        trial = self.trial
        is_affordable = time.monotonic() - self.saved_at >= checkpoint_interval(0, self.cost_seconds)
        samples_follow = self.best.samples_at_the_end and trial.is_at_last_step()
        if trial.ranks.agree(is_affordable) and (samples_follow or trial.evaluator.answer_measures):
            self.save(unevaluated=True)

    def save_if_needed(self, order: Order) -> None:
        """Saves if the order asks for it. A checkpoint from before this step's evaluation is announced as evaluated."""
        if order.is_final:
            return
        if order != Order.GO_ON or self.is_of_this_step():
            self.save()

    def save(self, unevaluated: bool = False) -> None:
        """Writes this step's checkpoint unless it is there, and announces it."""
        trial = self.trial
        began = time.monotonic()
        previous = self.latest
        self.best.write_held_weights()
        if not self.is_of_this_step():
            self.latest = self._write()
            self.latest_step = trial.state.step
            self.cost_seconds = time.monotonic() - began
        announcement = Checkpoint(
            path=str(self.latest),
            progress=trial.progress,
            cost=self.cost_seconds,
            weights=trial.state.best_weights,
            unevaluated=unevaluated,
        )
        self.channel.send(announcement)
        if previous != self.latest and trial.ranks.is_first:
            saving.remove(trial.folder, previous)
        self.best.note_checkpoint()
        self.interval_seconds = checkpoint_interval(trial.settings.sweep.checkpoint_every, self.cost_seconds)
        self.restart_clock()

    def _write(self) -> str:
        trial = self.trial
        final = trial.folder.checkpoint(trial.state.step)
        partial = trial.folder.scratch / final.name
        trial.engine.save_checkpoint(partial)
        with trial.ranks.first_alone() as is_first:
            if is_first:
                trial.state.save(partial)
                saving.publish(partial, final)
        return str(final.relative_to(trial.folder.trial.path))
