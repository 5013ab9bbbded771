"""Optuna's samplers, asked through a throwaway in-memory study.

The sampler is shown the history as it should see it, and a changed search space is no special case.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from sweeper.protocol.messages import OPEN_STATES, Params
from sweeper.search.trials import Past, curve, standing_at
from sweeper.spec.settings import Spec
from sweeper.spec.space import Dimension, Range, is_ordered

STARTUP_TRIALS = 10
# A long study shows the sampler its best and its latest trials, which keeps the cost of a trial flat.
_BEST_SHOWN, _LATEST_SHOWN = 25, 100


def points(spec: Spec, trials: Sequence[Past], fixed: Params, startup: int | None = STARTUP_TRIALS) -> Iterator[Params]:
    """Ever more suggestions: random ones until `startup` trials have ended (always, if None), then TPE's."""
    space = {name: dimension for name, dimension in spec.search.items() if name not in fixed}
    distributions = {name: distribution_of(dimension) for name, dimension in space.items()}
    # Seeded by the trial's number: one seed for the study would repeat its first points after a resume.
    seed = int(np.random.SeedSequence([spec.seed, len(trials)]).generate_state(1)[0])
    study = throwaway_study(seed)
    samplers = [study.sampler]
    if startup is not None:
        study.add_trials(filter(None, (_frozen(spec, trial, distributions) for trial in _shown(spec, trials))))
        # TPE can be sure of a point that was already tried; after a few of those, chance takes over.
        samplers = [optuna.samplers.TPESampler(n_startup_trials=startup, seed=seed, multivariate=True)] * 5 + samplers
    while True:
        study.sampler = samplers.pop(0) if samplers else study.sampler
        asked = study.ask(distributions).params
        yield {name: _decode(dimension, asked[name]) for name, dimension in space.items()} | fixed


def throwaway_study(seed: int) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    optuna.logging.set_verbosity(verbosity)
    return study


def _shown(spec: Spec, trials: Sequence[Past]) -> list[Past]:
    earlier = [trial for trial in trials[:-_LATEST_SHOWN] if trial.state == "complete"]
    earlier.sort(key=lambda trial: _score(spec, trial))
    return [*earlier[:_BEST_SHOWN], *trials[-_LATEST_SHOWN:]]


def _score(spec: Spec, trial: Past) -> float:
    return standing_at(spec, trial, curve(spec, trial)[-1][0]) or 0.0


def _frozen(spec: Spec, trial: Past, distributions: dict[str, BaseDistribution]) -> FrozenTrial | None:
    params = {name: encode(spec.search[name], trial.params[name]) for name in distributions}
    if None in params.values():  # outside the space as it is now
        return None
    known: dict[str, Any] = {"params": params, "distributions": distributions}
    if trial.state == "complete":
        return optuna.trial.create_trial(value=_score(spec, trial), **known)
    if trial.state in OPEN_STATES:
        return optuna.trial.create_trial(state=TrialState.RUNNING, **known)
    # Told as pruned: TPE ignores failed trials and would keep coming back. With no values, they rank last.
    values = {}
    if trial.state == "pruned" and (points := curve(spec, trial)):
        values = {sum(points[-1][0] >= at - 1e-9 for at in spec.sweep.evaluate_at): _score(spec, trial)}
    return optuna.trial.create_trial(state=TrialState.PRUNED, intermediate_values=values, **known)


def distribution_of(dimension: Dimension) -> BaseDistribution:
    """Numeric choices keep their order, so that what is learned about 16 says something about 32."""
    if not isinstance(dimension, Range):
        indices = range(len(dimension))
        return IntDistribution(0, indices[-1]) if is_ordered(dimension) else CategoricalDistribution(list(indices))
    if dimension.step is not None:
        return IntDistribution(0, int(dimension.size()) - 1)
    if dimension.integer:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def encode(dimension: Dimension, value: Any) -> float | None:
    if not isinstance(dimension, Range):
        choices = sorted(dimension) if is_ordered(dimension) else dimension
        return choices.index(value) if value in choices else None
    if not dimension.low <= value <= dimension.high:
        return None
    nearest = dimension.snap(value)
    return nearest if dimension.step is None else round((nearest - dimension.low) / dimension.step)


def _decode(dimension: Dimension, sampled: Any) -> Any:
    if not isinstance(dimension, Range):
        return (sorted(dimension) if is_ordered(dimension) else dimension)[sampled]
    return dimension.snap(sampled) if dimension.step is None else dimension.at(sampled)
