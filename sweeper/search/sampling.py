"""The next point to try: never one that was tried before."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence

from sweeper.protocol.messages import Params
from sweeper.search import grid, tpe
from sweeper.search.auto import evidence, proposing
from sweeper.search.trials import Past, Warn
from sweeper.spec.settings import Spec
from sweeper.spec.space import Range, space_size


def propose(
    spec: Spec, trials: Sequence[Past], hidden_size: int | None = None, warn: Warn = warnings.warn
) -> Params | None:
    """None once a finite space is used up."""
    for point in spec.sweep.start_from:
        fixed = _exact(spec, point)
        if not any(fixed.items() <= trial.params.items() for trial in trials):
            return complete(spec, trials, fixed, warn)
    return _first_new(spec, trials, {}, hidden_size, warn)


def complete(spec: Spec, trials: Sequence[Past], given: Params, warn: Warn = warnings.warn) -> Params:
    """`given`, with the names that it leaves out sampled."""
    fixed = _exact(spec, given)
    point = _first_new(spec, trials, fixed, None, warn) or next(_candidates(spec, trials, fixed, None, warn))
    return {name: point[name] for name in spec.search}


def _exact(spec: Spec, point: Params) -> Params:
    """Each value as the space itself writes it: 16, not 16.0."""
    dimensions = ((name, spec.search[name], value) for name, value in point.items())
    return {
        name: dimension.snap(value) if isinstance(dimension, Range) else dimension[dimension.index(value)]
        for name, dimension, value in dimensions
    }


def _first_new(spec: Spec, trials: Sequence[Past], fixed: Params, hidden_size: int | None, warn: Warn) -> Params | None:
    tried = {repr([trial.params[name] for name in spec.search]) for trial in trials}
    for candidate in _candidates(spec, trials, fixed, hidden_size, warn):
        if repr([candidate[name] for name in spec.search]) not in tried:
            return {name: candidate[name] for name in spec.search}
    return None


def _candidates(
    spec: Spec, trials: Sequence[Past], fixed: Params, hidden_size: int | None, warn: Warn
) -> Iterator[Params]:
    """The sampler's, then ever plainer ones: no history may make a study unrunnable."""
    free = {name: dimension for name, dimension in spec.search.items() if name not in fixed}
    sampler = spec.sweep.sampler if free else "grid"
    try:
        if sampler == "auto" and len(trials) < evidence.MOST_MODELLED:
            yield from proposing.points(spec, trials, fixed, hidden_size)
        if sampler in ("auto", "tpe"):
            yield from itertools.islice(tpe.points(spec, trials, fixed), 30)
    except Exception as error:
        warn(f"The sampler {sampler} failed, so a point is drawn at random: {error!r}")
    if sampler != "grid":
        yield from itertools.islice(tpe.points(spec, trials, fixed, startup=None), 30)
    if space_size(free) < math.inf:
        yield from (point | fixed for point in grid.points(free, spec.seed))
