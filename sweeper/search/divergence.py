"""Whether an evaluation shows that training has blown up."""

import math
from collections.abc import Mapping


def divergence_reason(
    metric: str, metrics: Mapping[str, float], untuned_loss: float | None, first_loss: float | None
) -> str | None:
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
