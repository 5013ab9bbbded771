"""Which evaluations can stop a trial. Both ends know, so that a script waits for the driver only at those."""

import math
from collections.abc import Mapping, Sequence

NEARLY_DONE = 0.95  # a trial that has come this far has nothing left to save, and a script may never report 1


def judged_fraction(fractions: Sequence[float], before: float, progress: float) -> float | None:
    """Returns the fraction at which an evaluation is judged, if it is the first at or past one."""
    crossed = [at for at in fractions if before < at - 1e-9 <= progress]
    if crossed and progress < NEARLY_DONE:
        return crossed[-1]
    return None


def divergence_reason(
    metric: str, metrics: Mapping[str, float], untuned_loss: float | None, first_loss: float | None
) -> str | None:
    """Returns how an evaluation shows that training diverged, if it does. A script then waits for the decision."""
    for name in ("eval_loss", metric):
        if name in metrics and not math.isfinite(metrics[name]):
            return f"{name} became {metrics[name]}"
    loss = metrics.get("eval_loss", -math.inf)
    if untuned_loss is not None:
        if loss > max(2 * untuned_loss, untuned_loss + 2):
            return f"eval_loss exploded to {loss:.4g}; the untuned model has {untuned_loss:.4g}"
    elif first_loss is not None and loss > max(10 * first_loss, first_loss + 10):  # a script's scale is unknown
        return f"eval_loss exploded from {first_loss:.4g} to {loss:.4g}"
    return None


def regression_divergence_reason(metric: str, metrics: Mapping[str, float], untuned_loss: float | None) -> str | None:
    """Does the same for a squared error, which may be in any unit."""
    loss = metrics.get("eval_loss", -math.inf)
    if untuned_loss and loss > 20 * untuned_loss:
        return f"eval_loss exploded to {loss:.4g}; the untuned model has {untuned_loss:.4g}"
    return divergence_reason(metric, metrics, untuned_loss=None, first_loss=None)
