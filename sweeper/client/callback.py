"""Connects any transformers `Trainer` to the sweep that started it."""

from numbers import Real
from typing import Any

from transformers import TrainerCallback

from sweeper.client.script import current_channel, report_metrics
from sweeper.protocol import Step

_CURVES = {"loss": "train_loss", "learning_rate": "learning_rate", "grad_norm": "grad_norm"}


class SweeperCallback(TrainerCallback):
    """Reports each evaluation, and stops training when the driver says so."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        channel = current_channel()
        if channel is not None and logs and "loss" in logs:
            metrics = {ours: float(logs[theirs]) for theirs, ours in _CURVES.items() if logs.get(theirs) is not None}
            channel.send(Step(_progress(state), metrics))

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **kwargs: Any) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, Real) and name != "epoch"}
        if not report_metrics(_progress(state), **numbers):
            control.should_training_stop = True


def _progress(state: Any) -> float:
    return min(state.global_step / state.max_steps, 1.0) if state.max_steps else 0.0
