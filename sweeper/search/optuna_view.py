"""The history as Optuna should see it, in a throwaway in-memory study. A changed space is no special case."""

import json
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from sweeper.protocol.messages import Params
from sweeper.search.trials import Past
from sweeper.spec.settings import Spec
from sweeper.spec.space import Dimension, Range, Space, contains, is_ordered


@dataclass(frozen=True)
class Coding:
    """How values are put to Optuna. `as_written` is for a class that the user named, which may know them."""

    space: Space
    as_written: bool

    def distributions(self) -> dict[str, BaseDistribution]:
        of = _written_distribution if self.as_written else distribution_of
        return {name: of(dimension) for name, dimension in self.space.items()}

    def encode(self, params: Params) -> Params | None:
        """None for a point outside the space as it is now."""
        if not self.space.keys() <= params.keys():
            return None
        if self.as_written:
            is_inside = all(contains(dimension, params[name]) for name, dimension in self.space.items())
            return {name: _plain(params[name]) for name in self.space} if is_inside else None
        found = {name: encode(dimension, params[name]) for name, dimension in self.space.items()}
        return None if None in found.values() else found

    def decode(self, sampled: Params) -> Params:
        of = _decode_written if self.as_written else _decode
        return {name: of(dimension, sampled[name]) for name, dimension in self.space.items()}


def throwaway_study(spec: Spec, *, sampler: Any = None, pruner: Any = None, directed: bool = False) -> optuna.Study:
    """It minimises costs, or if `directed`, has the objectives' own directions and scores. Only a sampler sees all."""
    objectives = spec.objectives if sampler else [spec.objective]
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        study_name=spec.study,
        directions=["maximize" if directed and each.direction == "maximize" else "minimize" for each in objectives],
        sampler=sampler or optuna.samplers.RandomSampler(0),
        pruner=pruner or optuna.pruners.NopPruner(),
    )
    optuna.logging.set_verbosity(verbosity)
    return study


def frozen(
    trial: Past,
    params: Params | None,
    distributions: dict[str, BaseDistribution],
    state: TrialState,
    value: float | list[float] | None = None,
    steps: dict[int, float] | None = None,
) -> FrozenTrial:
    """A trial without `params` keeps its number, which some samplers and pruners go by."""
    return optuna.trial.create_trial(
        state=state,
        values=value if value is None or isinstance(value, list) else [value],
        params=params or {},
        distributions=distributions if params else {},
        intermediate_values=steps,
        system_attrs=trial.optuna_attrs.get("trial"),
    )


def _written_distribution(dimension: Dimension) -> BaseDistribution:
    if not isinstance(dimension, Range):
        return CategoricalDistribution([_plain(choice) for choice in dimension])
    if dimension.step is None:
        return distribution_of(dimension)
    low, high = dimension.snap(dimension.low), dimension.snap(dimension.high)
    if dimension.integer:
        return IntDistribution(int(low), int(high), step=int(dimension.step))
    return FloatDistribution(low, high, step=dimension.step)


def _plain(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _decode_written(dimension: Dimension, sampled: Any) -> Any:
    if isinstance(dimension, Range):
        return dimension.snap(sampled)
    return dimension[[_plain(choice) for choice in dimension].index(sampled)]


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
