"""Connects any transformers `Trainer` to the sweep that started it."""

import sys
import traceback
from numbers import Real
from typing import Any

from transformers import Trainer, TrainerCallback

from sweeper.client.script import current_channel, report_metrics
from sweeper.protocol.messages import TrainStep

_CURVES = {"loss": "train_loss", "learning_rate": "learning_rate", "grad_norm": "grad_norm"}


class SweeperCallback(TrainerCallback):
    """Reports each evaluation on the Trainer's own eval set, and stops training when the driver says so."""

    eval_set: Any = None

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        channel = current_channel()
        if channel is not None and logs and "loss" in logs:
            metrics = {ours: float(logs[theirs]) for theirs, ours in _CURVES.items() if logs.get(theirs) is not None}
            channel.send(TrainStep(_progress(state), metrics))

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **kwargs: Any) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, Real) and name != "epoch"}
        if self.is_on_eval_set() and not report_metrics(_progress(state), **numbers):
            control.should_training_stop = True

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
