"""The next point to try: never one that was tried before."""

import itertools
import math
from collections.abc import Iterator, Sequence

from sweeper.protocol import Params
from sweeper.search import grid, tpe
from sweeper.search.trials import Past
from sweeper.spec.settings import Spec
from sweeper.spec.space import Range, space_size


def propose(spec: Spec, trials: Sequence[Past], hidden_size: int | None = None) -> Params | None:
    """None once a finite space is used up."""
    for point in spec.sweep.start_from:
        fixed = _exact(spec, point)
        if not any(fixed.items() <= trial.params.items() for trial in trials):
            return complete(spec, trials, fixed)
    return _first_new(spec, trials, {}, hidden_size)


def complete(spec: Spec, trials: Sequence[Past], given: Params) -> Params:
    """`given`, with the names that it leaves out sampled."""
    fixed = _exact(spec, given)
    return _first_new(spec, trials, fixed) or {
        name: next(_candidates(spec, trials, fixed))[name] for name in spec.search
    }


def _exact(spec: Spec, point: Params) -> Params:
    """Each value as the space itself writes it: 16, not 16.0."""
    dimensions = ((name, spec.search[name], value) for name, value in point.items())
    return {
        name: dimension.snap(value) if isinstance(dimension, Range) else dimension[dimension.index(value)]
        for name, dimension, value in dimensions
    }


def _first_new(spec: Spec, trials: Sequence[Past], fixed: Params, hidden_size: int | None = None) -> Params | None:
    tried = {repr([trial.params[name] for name in spec.search]) for trial in trials}
    for candidate in _candidates(spec, trials, fixed, hidden_size):
        if repr([candidate[name] for name in spec.search]) not in tried:
            return {name: candidate[name] for name in spec.search}
    return None


def _candidates(spec: Spec, trials: Sequence[Past], fixed: Params, hidden_size: int | None = None) -> Iterator[Params]:
    free = {name: dimension for name, dimension in spec.search.items() if name not in fixed}
    if free and spec.sweep.sampler == "auto":
        from sweeper.search.auto import evidence, proposing  # SciPy takes half a second to import

        if len(trials) < evidence.MOST_MODELLED:
            yield from proposing.points(spec, trials, fixed, hidden_size)
    if free and spec.sweep.sampler != "grid":
        startup = None if spec.sweep.sampler == "random" else tpe.STARTUP_TRIALS
        yield from itertools.islice(tpe.points(spec, trials, fixed, startup), 30)
    if space_size(free) < math.inf:
        yield from (point | fixed for point in grid.points(free, spec.seed))
