"""The history as Optuna should see it, in a throwaway in-memory study. A changed space is no special case."""

import functools
import json
from dataclasses import dataclass
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from sweeper.protocol.messages import Params
from sweeper.search.ranking import RankedTrial
from sweeper.spec.settings import Spec
from sweeper.spec.space import Dimension, Range, Space, contains, is_ordered


@dataclass(frozen=True)
class Coding:
    """How values are put to Optuna. `as_written` is for a class that the user named, which may know them."""

    space: Space
    as_written: bool

    @functools.cached_property
    def distributions(self) -> dict[str, BaseDistribution]:
        if self.as_written:
            return {name: _written_distribution(dimension) for name, dimension in self.space.items()}
        return {name: _distribution(dimension) for name, dimension in self.space.items()}

    def encode(self, params: Params) -> Params | None:
        """Returns the point as Optuna takes it, or None if it lies outside the space as it is now."""
        if not self.space.keys() <= params.keys():
            return None
        if self.as_written:
            if not all(contains(dimension, params[name]) for name, dimension in self.space.items()):
                return None
            return {name: _plain(params[name]) for name in self.space}
        encoded = {name: _encode(dimension, params[name]) for name, dimension in self.space.items()}
        if None in encoded.values():
            return None
        return encoded

    def decode(self, sampled: Params) -> Params:
        if self.as_written:
            return {name: _decode_written(dimension, sampled[name]) for name, dimension in self.space.items()}
        return {name: _decode(dimension, sampled[name]) for name, dimension in self.space.items()}


def throwaway_study(spec: Spec, *, sampler: Any = None, pruner: Any = None, directed: bool = False) -> optuna.Study:
    """Returns an empty study that minimises costs, or if `directed`, has the objectives' own directions and scores.

    Only a sampler is told of the objectives after the first.
    """
    objectives = spec.objectives if sampler else [spec.objective]
    directions: list[Literal["minimize", "maximize"]] = []
    for objective in objectives:
        is_maximised = directed and objective.direction == "maximize"
        directions.append("maximize" if is_maximised else "minimize")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        study_name=spec.study,
        directions=directions,
        sampler=sampler or optuna.samplers.RandomSampler(0),
        pruner=pruner or optuna.pruners.NopPruner(),
    )
    optuna.logging.set_verbosity(verbosity)
    return study


def frozen(
    trial: RankedTrial,
    coding: Coding,
    state: TrialState,
    *,
    values: list[float] | None = None,
    steps: dict[int, float] | None = None,
) -> FrozenTrial:
    """Returns the trial as Optuna's. One outside the space has no params, but keeps the number that some go by."""
    params = coding.encode(trial.params) or {}
    return optuna.trial.create_trial(
        state=state,
        values=values,
        params=params,
        distributions={name: coding.distributions[name] for name in params},
        intermediate_values=steps,
        system_attrs=dict(trial.optuna_attrs.get("trial", {})),  # a copy, since Optuna keeps constraints in it
    )


def _in_order(choices: list[Any]) -> list[Any]:
    """Returns numeric choices sorted, so that what is learned about 16 says something about 32."""
    return sorted(choices) if is_ordered(choices) else choices


def _plain(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _written_distribution(dimension: Dimension) -> BaseDistribution:
    if not isinstance(dimension, Range):
        return CategoricalDistribution([_plain(choice) for choice in dimension])
    if dimension.step is None:
        return _distribution(dimension)
    low = dimension.snap(dimension.low)
    high = dimension.snap(dimension.high)
    if dimension.integer:
        return IntDistribution(int(low), int(high), step=int(dimension.step))
    return FloatDistribution(low, high, step=dimension.step)


def _decode_written(dimension: Dimension, sampled: Any) -> Any:
    if isinstance(dimension, Range):
        return dimension.snap(sampled)
    return dimension[[_plain(choice) for choice in dimension].index(sampled)]


def _distribution(dimension: Dimension) -> BaseDistribution:
    """Returns the distribution of a range's values, or of the indices of its steps or of a list's choices."""
    if not isinstance(dimension, Range):
        if is_ordered(dimension):
            return IntDistribution(0, len(dimension) - 1)
        return CategoricalDistribution(list(range(len(dimension))))
    if dimension.step is not None:
        return IntDistribution(0, int(dimension.size()) - 1)
    if dimension.integer:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _encode(dimension: Dimension, value: Any) -> float | None:
    if not isinstance(dimension, Range):
        if value not in dimension:
            return None
        return _in_order(dimension).index(value)
    if not dimension.low <= value <= dimension.high:
        return None
    nearest = dimension.snap(value)
    if dimension.step is None:
        return nearest
    return round((nearest - dimension.low) / dimension.step)


def _decode(dimension: Dimension, sampled: Any) -> Any:
    if not isinstance(dimension, Range):
        return _in_order(dimension)[sampled]
    if dimension.step is None:
        return dimension.snap(sampled)
    return dimension.at(sampled)
