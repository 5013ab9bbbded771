"""Each sampler as an Optuna `BaseSampler`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler

from sweeper.protocol.messages import Params
from sweeper.search import grid
from sweeper.search.auto.acquisition import Outlook
from sweeper.search.optuna_view import Coding
from sweeper.search.trials import Context, Past
from sweeper.spec import classes
from sweeper.spec.settings import Spec
from sweeper.spec.space import Space

STARTUP_TRIALS, MOST_SHOWN = 10, 125
# These go through one fixed order, and know their place in it from the history.
_ORDERED = optuna.samplers.GridSampler, optuna.samplers.QMCSampler, optuna.samplers.BruteForceSampler


class _ListedSampler(BaseSampler):
    """Hands out whole points from a list, the most wanted first."""

    def __init__(self, coding: Coding, points: Iterator[Params]) -> None:
        self.coding, self.points = coding, points

    def infer_relative_search_space(self, study: optuna.Study, trial: optuna.trial.FrozenTrial) -> dict[str, Any]:
        return self.coding.distributions()

    def sample_relative(self, study: optuna.Study, trial: optuna.trial.FrozenTrial, search_space: Any) -> Params:
        return self.coding.encode(next(self.points)) or {}

    def sample_independent(self, study: optuna.Study, trial: Any, param_name: str, param_distribution: Any) -> Any:
        raise ValueError(f"{param_name} is not in this sampler's space")


class AutoSampler(_ListedSampler):
    def __init__(self, coding: Coding, outlook: Outlook, fixed: Params) -> None:
        super().__init__(coding, (point for point, _ in outlook.new_points(fixed)))


class StridingSampler(_ListedSampler):
    def __init__(self, coding: Coding, seed: int) -> None:
        super().__init__(coding, grid.points(coding.space, seed))


@dataclass(frozen=True)
class Choice:
    """A sampler, and how it is asked."""

    sampler: BaseSampler
    coding: Coding
    tries: float  # for a point that is new
    shown: float = 0  # how many trials it is told of. A long study shows its best and its latest


def choose(name: Any, spec: Spec, space: Space, trials: Sequence[Past], fixed: Params, context: Context) -> Choice:
    """`space` holds the names to draw, within the variant that `fixed` settles."""
    coding = Coding(space, as_written=not isinstance(name, str))
    if not isinstance(name, str):
        kind, seed = classes.find(name["class"], context.folder), (name.get("args") or {}).get("seed") or spec.seed
        if not classes.takes_seed(kind):  # it may begin with the same points each time that it is built
            return Choice(classes.build(name, context.folder), coding, len(trials) + 5, np.inf)
        seed = seed if issubclass(kind, _ORDERED) else _seed_for(seed, trials)
        return Choice(classes.build(name, context.folder, seed=seed), coding, 5, np.inf)
    seed = _seed_for(spec.seed, trials)
    match name:
        case "auto":
            return Choice(AutoSampler(coding, Outlook(spec, trials, context), fixed), coding, 1)
        case "grid":
            return Choice(StridingSampler(coding, spec.seed), coding, np.inf)
        case "tpe":
            tpe = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIALS, seed=seed, multivariate=True)
            return Choice(tpe, coding, 5, MOST_SHOWN)
        case "gp":
            return Choice(optuna.samplers.GPSampler(seed=seed), coding, 3, MOST_SHOWN)
        case "qmc":
            sampler = optuna.samplers.QMCSampler(scramble=True, seed=spec.seed, warn_independent_sampling=False)
            return Choice(sampler, coding, 30, MOST_SHOWN)
    return Choice(optuna.samplers.RandomSampler(seed), coding, 30)


def _seed_for(seed: int, trials: Sequence[Past]) -> int:
    """By the trial's number: one seed for the study would repeat its first points after a resume."""
    return int(np.random.SeedSequence([seed, len(trials)]).generate_state(1)[0])
