"""Writes a torch profiler trace for `resources.profiler`."""

from typing import Any

import torch
from transformers import TrainerCallback


class Profiling(TrainerCallback):
    """Traces up to three steps, after one to warm up."""

    def __init__(self, path: str, steps_left: int) -> None:
        warmup = min(1, steps_left - 1)
        self.profiler = torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=warmup, active=min(3, steps_left - warmup), repeat=1),
            on_trace_ready=lambda profiler: profiler.export_chrome_trace(path),
        )
        self.started = False

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if not self.started:
            self.started = True
            self.profiler.start()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.profiler.step()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.profiler.stop()
