"""Whether a trial's layers can be compiled, and whether that would repay its time."""

import math

from sweeper.protocol.messages import Request
from sweeper.spec.trial import TrialSettings

# How long the steps that lie ahead of a worker must take. Compiling is reckoned to take a minute, and to save a fifth
# of a step on a GPU. On the CPU, where matrix products take most of the time, it saves nothing.
LEAST_SECONDS = {"cuda": 300.0, "cpu": math.inf}


def obstacle(settings: TrialSettings, request: Request) -> str | None:
    """Returns why this trial's layers cannot be compiled, if that is known without trying."""
    if not request.may_compile:
        return "a trial of this study crashed with them."
    if not settings.strategy.is_whole:
        return f"strategy: {settings.strategy.name} runs its own code between and inside the layers."
    if settings.model.quantization == "int8":
        return "the shapes in an int8 layer depend on its inputs' values."
    return None


def repays(request: Request, *, step_seconds: float, steps: int, steps_done: int) -> bool:
    """Tells whether the rest of this trial, and the trials that its worker can expect, are long enough."""
    seconds = step_seconds * (steps - steps_done + request.trials_ahead * steps)
    if request.most_seconds is not None:
        seconds = min(seconds, request.most_seconds)
    return seconds >= LEAST_SECONDS[request.device]
