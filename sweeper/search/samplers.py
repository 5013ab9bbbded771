"""Each sampler as an Optuna `BaseSampler`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler

from sweeper.protocol.messages import Params
from sweeper.search import grid
from sweeper.search.auto.acquisition import Acquisition
from sweeper.search.optuna_view import Coding
from sweeper.search.ranking import RankedTrial
from sweeper.search.trials import Context
from sweeper.spec import classes
from sweeper.spec.settings import Spec
from sweeper.spec.space import Space

STARTUP_TRIALS = 10
MOST_SHOWN = 125
# These go through one fixed order, and know their place in it from the history.
_ORDERED = (optuna.samplers.GridSampler, optuna.samplers.QMCSampler, optuna.samplers.BruteForceSampler)


class ListedSampler(BaseSampler):
    """Hands out whole points from a list, the most wanted first."""

    def __init__(self, coding: Coding, points: Iterator[Params]) -> None:
        self.coding = coding
        self.points = points

    def infer_relative_search_space(self, study: optuna.Study, trial: optuna.trial.FrozenTrial) -> dict[str, Any]:
        return self.coding.distributions

    def sample_relative(self, study: optuna.Study, trial: optuna.trial.FrozenTrial, search_space: Any) -> Params:
        return self.coding.encode(next(self.points)) or {}

    def sample_independent(self, study: optuna.Study, trial: Any, param_name: str, param_distribution: Any) -> Any:
        raise ValueError(f"{param_name} is not in this sampler's space")


@dataclass(frozen=True)
class Choice:
    """A sampler, and how it is asked."""

    sampler: BaseSampler
    coding: Coding
    tries: float  # for a point that is new
    shown: float = 0  # how many trials it is told of. A long study shows its best and its latest


def choose(
    setting: Any, spec: Spec, trials: Sequence[RankedTrial], context: Context, *, space: Space, fixed: Params
) -> Choice:
    """Builds the sampler that `setting` names, to draw the names of `space` in the variant that `fixed` settles."""
    if not isinstance(setting, str):
        return _of_class(setting, spec, trials, context, Coding(space, as_written=True))
    coding = Coding(space, as_written=False)
    seed = _seed_for(spec.seed, trials)
    match setting:
        case "auto":
            candidates = Acquisition(spec, trials, context).new_points(fixed)
            return Choice(ListedSampler(coding, (candidate.point for candidate in candidates)), coding, tries=1)
        case "grid":
            return Choice(ListedSampler(coding, grid.points(space, spec.seed)), coding, tries=math.inf)
        case "tpe":
            tpe = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIALS, seed=seed, multivariate=True)
            return Choice(tpe, coding, tries=5, shown=MOST_SHOWN)
        case "gp":
            return Choice(optuna.samplers.GPSampler(seed=seed), coding, tries=3, shown=MOST_SHOWN)
        case "qmc":
            qmc = optuna.samplers.QMCSampler(scramble=True, seed=spec.seed, warn_independent_sampling=False)
            return Choice(qmc, coding, tries=30, shown=MOST_SHOWN)
    return Choice(optuna.samplers.RandomSampler(seed), coding, tries=30)


def _of_class(setting: Any, spec: Spec, trials: Sequence[RankedTrial], context: Context, coding: Coding) -> Choice:
    """Builds a sampler that the spec names by its class."""
    sampler_class = classes.find(setting["class"], context.folder)
    if not classes.takes_seed(sampler_class):  # it may begin with the same points each time that it is built
        return Choice(classes.build(setting, context.folder), coding, tries=len(trials) + 5, shown=math.inf)
    arguments = setting.get("args") or {}
    seed = arguments.get("seed") or spec.seed
    if not issubclass(sampler_class, _ORDERED):
        seed = _seed_for(seed, trials)
    return Choice(classes.build(setting, context.folder, seed=seed), coding, tries=5, shown=math.inf)


def _seed_for(seed: int, trials: Sequence[RankedTrial]) -> int:
    """Returns a seed for the next trial alone. One seed for the study would repeat its first points after a resume."""
    return int(np.random.SeedSequence([seed, len(trials)]).generate_state(1)[0])
