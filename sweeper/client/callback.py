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
            self.save_and_stop(args, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **kwargs: Any) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, Real) and name != "epoch"}
        channel = current_channel()
        if channel is None or channel.is_leaving or self.is_repeated(state) or not self.is_on_eval_set():
            return
        if not report_metrics(_progress(state), **numbers):
            control.should_training_stop = True
            if channel.is_leaving:
                self.save_and_stop(args, control)

    def is_repeated(self, state: Any) -> bool:
        return bool(state.global_step == self.resumed_at and state.global_step < state.max_steps)

    def save_and_stop(self, args: Any, control: Any) -> None:
        control.should_save = control.should_training_stop = True
        self.output_dir, args.output_dir = self.output_dir or args.output_dir, str(checkpoint_dir())

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """A checkpoint is named only once it is whole. The Trainer's own, from `save_strategy`, count too."""
        saved, channel = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute(), current_channel()
        args.output_dir, self.output_dir = self.output_dir or args.output_dir, None
        if channel is not None and channel.speaks and channel.resumable:
            before = last_checkpoint()
            write_atomically(checkpoint_dir() / LATEST, str(saved))
            if (
                before
                and Path(before) not in (saved, Path(state.best_model_checkpoint or ""))
                and Path(before).parent == checkpoint_dir()
            ):
                shutil.rmtree(before, ignore_errors=True)

    def is_on_eval_set(self) -> bool:
        """A score on a test set must not choose the winner. Only `evaluate`'s own arguments say which set it was."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "evaluate" and isinstance(trainer := frame.f_locals.get("self"), Trainer):
                given = frame.f_locals.get("eval_dataset")
                given = trainer.eval_dataset if given is None or isinstance(given, str) else given
                if self.eval_set is None:
                    self.eval_set = given if trainer.eval_dataset is None else trainer.eval_dataset
                parts = self.eval_set.values() if isinstance(self.eval_set, dict) else ()
                return any(given is own for own in (self.eval_set, *parts))
        return True


def _progress(state: Any) -> float:
    return min(state.global_step / state.max_steps, 1.0) if state.max_steps else 0.0
