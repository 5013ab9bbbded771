"""Signs that a better recipe lies outside what was searched."""

import json
import math
from typing import Any

from pydantic import ValidationError

from sweeper.search.trials import curve
from sweeper.spec.settings import Spec, Train
from sweeper.spec.space import Dimension, Range, is_ordered
from sweeper.store.records import TrialRecord
from sweeper.wording import score_text, value_text

EDGE = 0.05  # of a range
NOTICEABLE = 0.01  # of a score


def about(spec: Spec, winner: TrialRecord) -> list[str]:
    lines = []
    for name, dimension in spec.search.items():
        if (wider := _widened(dimension, winner.params[name])) and (spec.command or _is_allowed(name, wider)):
            value, line = value_text(winner.params[name]), json.dumps(wider).replace('"', "")
            lines.append(
                f"{name}={value} is at the edge of its range. To look further, write under search: {name}: {line}"
            )
    points, sign = curve(spec, winner), -1 if spec.maximize else 1
    if len(points) > 1:
        (_, before), (_, last), (at, best) = points[-2], points[-1], min(points, key=lambda point: point[1])
        if last - best > NOTICEABLE * abs(best):
            lines.append(
                f"The winner overfitted: {spec.sweep.metric} was {score_text(sign * best)} at {at:.0%} and "
                f"{score_text(sign * last)} later. Try fewer epochs or more data."
            )
        elif before - last > NOTICEABLE * abs(last):
            lines.append(
                f"The winner was still improving at its end ({score_text(sign * before)} to {score_text(sign * last)})."
                " Try more epochs or more data."
            )
    return lines


def _widened(dimension: Dimension, value: Any) -> Any:
    """The dimension as it should be written, if `value` is at an end that can move."""
    if not isinstance(dimension, Range):
        if len(dimension) < 3 or not is_ordered(dimension):  # of two choices, either is an edge
            return None
        choices = sorted(dimension)
        if value == choices[-1] and value > 0:
            return [*choices, value * 2]
        lower = value // 2 if isinstance(value, int) else value / 2
        return [lower, *choices] if value == choices[0] and lower > 0 else None
    low, high = dimension.low, dimension.high
    if dimension.size() < 3 or not low <= value <= high:
        return None
    place = math.log(value / low) / math.log(high / low) if dimension.log else (value - low) / (high - low)
    if place >= 1 - EDGE:
        high = high * 4 if dimension.log else 2 * high - low
    elif place <= EDGE and low > 0 and dimension.step is None and not (dimension.integer and low == 1):
        low = max(1, low // 4) if dimension.integer else low / 4
    else:
        return None
    kind = int if dimension.integer else lambda number: float(f"{number:.6g}")
    return {"low": kind(low), "high": kind(high)} | dimension.model_dump(include={"log", "step"}, exclude_defaults=True)


def _is_allowed(name: str, wider: Any) -> bool:
    try:
        for value in (wider["low"], wider["high"]) if isinstance(wider, dict) else wider:
            Train.model_validate({name: value})
    except ValidationError:
        return False
    return True
