"""Writes a torch profiler trace for `resources.profiler`."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from sweeper.training.trial import Trial


@contextlib.contextmanager
def profiled(trial: Trial) -> Iterator[Callable[[], None]]:
    """Traces up to three steps, after one to warm up. It yields what to call after each step."""
    if not trial.settings.resources.profiler:
        yield lambda: None
        return
    trace = str(trial.folder.trial.trace(trial.ranks.rank))
    steps_left = trial.last_step - trial.state.step
    warmup = min(1, steps_left - 1)
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=min(3, steps_left - warmup), repeat=1)
    profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=lambda done: done.export_chrome_trace(trace))
    with profiler:
        yield profiler.step
