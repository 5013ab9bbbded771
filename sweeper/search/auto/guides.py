"""What is known before a study has scores of its own: published sweeps, and the studies that it learns from."""

from collections.abc import Callable, Sequence

import numpy as np

from sweeper.protocol.messages import Params
from sweeper.search.auto import cube, curves, prior
from sweeper.search.auto.forecast import Forecast, Guide
from sweeper.search.trials import Context, Earlier
from sweeper.spec.settings import Spec
from sweeper.spec.space import contains

# How far each is trusted before any evidence, and that weight's deviation.
LEARNING_RATE, SHIFT, RANK, EARLIER = (0.6, 1.5), (0.0, 3.0), (0.2, 0.01), (0.8, 0.4)


def guides_for(spec: Spec, context: Context) -> list[Guide]:
    def of(misfit: Callable[[Spec, Context, Params], float]) -> Callable[[Sequence[Params]], np.ndarray]:
        return lambda points: np.array([misfit(spec, context, point) for point in points])[:, None]

    return [
        Guide(of(prior.learning_rate_misfit), *LEARNING_RATE),
        Guide(of(prior.learning_rate_shift), *SHIFT),
        Guide(of(prior.rank_misfit), *RANK),
        *(_from(spec, each, len(context.earlier)) for each in context.earlier),
    ]


def _from(spec: Spec, earlier: Earlier, among: int) -> Guide:
    """The other study's own forecast. It is on a standard scale, so only its shape carries over."""
    theirs, rungs = earlier.spec, curves.rungs_of(spec)
    found = [curves.curve_of(theirs, rungs, trial) for trial in earlier.trials]
    space = theirs.space
    forecast = Forecast(space, rungs, curves.observations(found, len(rungs)), ())
    best = min(found, key=lambda each: each.best).trial.params

    def as_theirs(point: Params) -> Params:
        """Their best trial stands in for a name that we do not search, or a value that they cannot place."""
        shared = ((name, value, space[name]) for name, value in point.items() if name in space)
        return best | {name: value for name, value, span in shared if cube.is_number(value) or contains(span, value)}

    def scores(points: Sequence[Params]) -> np.ndarray:
        return forecast.predict([as_theirs(point) for point in points])[0]

    return Guide(scores, EARLIER[0] / among, EARLIER[1])
