"""What the trials so far say: the score to beat, the compute left, and whether early ranks can be trusted."""

import itertools
import math
from collections.abc import Sequence

from sweeper.protocol.messages import OPEN_STATES
from sweeper.search.auto.forecast import Forecast
from sweeper.search.trials import Past, curve
from sweeper.spec.settings import Spec
from sweeper.spec.space import space_size

MOST_MODELLED = 50  # trials; a longer study goes on with TPE
RATION, LEAST_RATION = 0.195, 3.0  # full trials beyond the first evaluations: for each trial of the study, and in all
FINALISTS = 3
FEWEST_FOR_FINALS = 16
WOBBLE = 0.005  # of a score: while the learning rate is high, a trial may lose this much and still end well


def is_rationed(spec: Spec) -> bool:
    """With epochs searched, the same fraction is not the same amount of data."""
    return spec.sweep.pruner == "auto" and "epochs" not in spec.search


def ranks_hold(spec: Spec, trials: Sequence[Past]) -> bool:
    """Where scores turn and worsen, the early leaders are only the first to peak, and slower trials pass them."""
    curves = (at_fractions(spec, trial) for trial in trials if trial.state != "diverged")
    pairs = (pair for points in curves for pair in itertools.combinations(points, 2))
    return not any(later > earlier + WOBBLE * abs(earlier) for (_, earlier), (_, later) in pairs)


def holds_finals(spec: Spec, trials: Sequence[Past]) -> bool:
    """Whether the long runs can wait for the end. A run with a timeout may never get there."""
    sweep = spec.sweep
    can_go_back = sweep.sampler == "auto" and space_size(spec.search) == math.inf and sweep.timeout is None
    has_room = FEWEST_FOR_FINALS <= sweep.trials <= MOST_MODELLED and len(sweep.evaluate_at) >= 3
    return is_rationed(spec) and can_go_back and has_room and ranks_hold(spec, trials)


def scoring_fractions(spec: Spec, after: float) -> list[float]:
    """The evaluations still to come that could give a trial its score."""
    return [at for at in spec.sweep.evaluate_at if at > after + 1e-9 and (at == 1 or spec.sweep.select == "best")]


def to_beat(spec: Spec, trials: Sequence[Past]) -> float | None:
    """The best score that could still be the winner's, else the best of any trial; None before the first."""
    curves = [(trial.state, found) for trial in trials if trial.state != "diverged" and (found := curve(spec, trial))]
    if spec.sweep.select == "last":
        valid = [found[-1][1] for state, found in curves if state == "complete"]
    else:
        valid = [score for state, found in curves if state in ("complete", *OPEN_STATES) for _, score in found]
    return min(valid or [score for _, found in curves for _, score in found], default=None)


def forecast_of(spec: Spec, trials: Sequence[Past]) -> Forecast:
    seen = [(trial, *point) for trial in trials if trial.state != "diverged" for point in at_fractions(spec, trial)]
    return Forecast(spec, [(trial.params, progress) for trial, progress, _ in seen], [score for _, _, score in seen])


def at_fractions(spec: Spec, trial: Past) -> list[tuple[float, float]]:
    """A script may report a thousand times. Its best, its last and those at a few fractions say enough."""
    points, fractions = curve(spec, trial), spec.sweep.evaluate_at
    few = fractions[:: len(fractions) // 6 + 1]
    firsts = (next((point for point in points if point[0] >= at - 1e-9), None) for at in few)
    return sorted({*filter(None, firsts), *points[-1:], *sorted(points, key=lambda point: point[1])[:1]})


def credit(spec: Spec, trials: Sequence[Past]) -> float:
    """What may have been spent by now, less what was. A trial that is going on is counted to its end."""
    spent = 0.0
    for trial in trials:
        if reached := [progress for progress, _ in curve(spec, trial) if progress >= spec.sweep.evaluate_at[0] - 1e-9]:
            spent += (1.0 if trial.state in OPEN_STATES else reached[-1]) - reached[0]
    ration = max(RATION * spec.sweep.trials, LEAST_RATION)
    return (ration - 0.5) * min(1.0, (len(trials) + 1) / spec.sweep.trials) - spent
