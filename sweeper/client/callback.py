"""Connects any transformers `Trainer` to the sweep that started it."""

import shutil
import sys
import traceback
from numbers import Real
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from sweeper.client.script import LATEST, checkpoint_dir, current_channel, last_checkpoint, report_metrics
from sweeper.protocol.folders import write_atomically
from sweeper.protocol.messages import TrainStep

# The Trainer's names in its logs, and ours.
_CURVES = {"loss": "train_loss", "learning_rate": "learning_rate", "grad_norm": "grad_norm"}


class SweeperCallback(TrainerCallback):
    """Reports each evaluation on the Trainer's own eval set, and stops training when the driver says so.

    For a `resumable` script that is parked or paused, it first has the Trainer save a checkpoint.
    """

    eval_set: Any = None
    resumed_at: int | None = None  # an evaluation at this step was reported before
    output_dir: str | None = None  # the script's own, while the Trainer saves into ours

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.resumed_at = state.global_step or None

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        channel = current_channel()
        if channel is not None and logs and "loss" in logs:
            metrics = {ours: float(logs[theirs]) for theirs, ours in _CURVES.items() if logs.get(theirs) is not None}
            channel.send(TrainStep(_progress(state), metrics))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        channel = current_channel()
        if channel is not None and channel.pauses_at(state.global_step, _progress(state)):
            self._save_and_stop(args, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **kwargs: Any) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, Real) and name != "epoch"}
        channel = current_channel()
        if channel is None or channel.is_leaving:
            return
        if self._was_reported(state) or not self._is_on_eval_set():
            return
        if not report_metrics(_progress(state), **numbers):
            control.should_training_stop = True
            if channel.is_leaving:
                self._save_and_stop(args, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Names a checkpoint as the latest, now that it is whole. The Trainer's own, by `save_strategy`, count too."""
        saved = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()
        channel = current_channel()
        if self.output_dir:
            args.output_dir = self.output_dir
        self.output_dir = None
        if channel is not None and channel.speaks and channel.resumable:
            _name_as_latest(saved, best=state.best_model_checkpoint)

    def _was_reported(self, state: Any) -> bool:
        return bool(state.global_step == self.resumed_at and state.global_step < state.max_steps)

    def _save_and_stop(self, args: Any, control: Any) -> None:
        control.should_save = True
        control.should_training_stop = True
        if not self.output_dir:
            self.output_dir = args.output_dir
        args.output_dir = str(checkpoint_dir())

    def _is_on_eval_set(self) -> bool:
        """Returns whether the evaluation under way is on the eval set, since a test set must not choose the winner."""
        call = _evaluate_call()
        if call is None:
            return True
        trainer, evaluated = call
        if evaluated is None or isinstance(evaluated, str):  # A text names a part of the Trainer's own set.
            evaluated = trainer.eval_dataset
        if self.eval_set is None:
            self.eval_set = trainer.eval_dataset
        if self.eval_set is None:  # The first set that the script evaluates on is then taken for it.
            self.eval_set = evaluated
        if evaluated is self.eval_set:
            return True
        return isinstance(self.eval_set, dict) and any(evaluated is part for part in self.eval_set.values())


def _evaluate_call() -> tuple[Trainer, Any] | None:
    """Returns the Trainer whose `evaluate` is running, and that call's `eval_dataset`. No callback is told of it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "evaluate":
            trainer = frame.f_locals.get("self")
            if isinstance(trainer, Trainer):
                return trainer, frame.f_locals.get("eval_dataset")
    return None


def _name_as_latest(checkpoint: Path, best: str | None) -> None:
    """Notes the checkpoint to go on from. It removes the one before, if that is in our folder and is not the best."""
    previous = last_checkpoint()
    write_atomically(checkpoint_dir() / LATEST, str(checkpoint))
    if previous is None or Path(previous).parent != checkpoint_dir():
        return
    is_best = best is not None and Path(previous) == Path(best)
    if Path(previous) != checkpoint and not is_best:
        shutil.rmtree(previous, ignore_errors=True)


def _progress(state: Any) -> float:
    if not state.max_steps:
        return 0.0
    return min(state.global_step / state.max_steps, 1.0)
