"""What `sampler: auto` tries next."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sweeper.protocol.messages import OPEN_STATES, Params
from sweeper.search.auto import cube, evidence
from sweeper.search.trials import Past, standing_at
from sweeper.spec.settings import Spec
from sweeper.spec.space import Range, contains

SPREAD = 5  # trials that are spread evenly before the forecast picks any
CANDIDATES = 192


def points(spec: Spec, trials: Sequence[Past], fixed: Params, hidden_size: int | None) -> Iterator[Params]:
    """Candidates, the most wanted first."""
    if not trials:
        yield _first_point(spec, hidden_size) | fixed
        return
    finals = evidence.holds_finals(spec, trials)
    # Early ranks can mislead with no score ever worsening, so the very last trial is the forecast's choice.
    is_last = len(trials) == spec.sweep.trials - 1
    if finals and not fixed and not is_last:
        yield from _finalist(spec, trials)
    candidates = [point | fixed for point in _candidates(spec, len(trials))]
    to_beat = evidence.to_beat(spec, trials)
    forecast = evidence.forecast_of(spec, trials) if len(trials) >= 3 and to_beat is not None else None
    # Points that differ only in what has not mattered are not far apart.
    weights = forecast.relevance(candidates[:64]) + 0.05 if forecast else np.ones(len(spec.search))
    if forecast is None and spec.sweep.trials < evidence.FEWEST_FOR_FINALS:  # too few trials to wait and find out
        weights += [9 * (name == "learning_rate") for name in spec.search]
    tried = cube.positions(spec.search, [trial.params for trial in trials])
    gaps = np.tensordot(weights / weights.sum(), cube.squared_gaps(cube.positions(spec.search, candidates), tried), 1)
    merit = np.sqrt(gaps.min(1))
    if finals and not is_last:
        if len(trials) >= spec.sweep.trials / 2 and (leaders := _leaders(spec, trials)[:3]):
            merit *= sum(np.exp(-gaps[:, index] / 0.1) / place for place, index in enumerate(leaders, 1))
    elif forecast and to_beat is not None and len(trials) >= SPREAD:
        queries = [(point, at) for point in candidates for at in evidence.scoring_fractions(spec, 0.0)]
        gains = forecast.outlook(queries, to_beat)[1].reshape(len(candidates), -1).max(1)
        is_short = not finals and evidence.is_rationed(spec) and evidence.credit(spec, trials) < 0
        if is_short:  # so let it explore
            merit *= (np.argsort(np.argsort(gains)) / len(gains)) ** 2
        else:  # what the trials in flight will show is not known yet, so look elsewhere
            merit = gains * (1 - np.exp(-gaps[:, [trial.state in OPEN_STATES for trial in trials]] / 0.03)).prod(1)
    nearness = np.exp(-(gaps - gaps.min(1, keepdims=True)) / 0.02)
    died = np.array([trial.state in ("diverged", "oom", "failed") for trial in trials])
    merit *= (1.01 - nearness @ died / nearness.sum(1)) ** 3
    yield from (candidates[index] for index in np.argsort(-merit, kind="stable"))


def prior_learning_rate(hidden_size: int) -> float:
    """About 3e-4 suits LoRA on large models; narrow ones want more."""
    return float(f"{3e-4 * max(1.0, 4096 / hidden_size) ** 0.5:.2g}")


def _first_point(spec: Spec, hidden_size: int | None) -> Params:
    point = {name: cube.value_at(dimension, 0.49) for name, dimension in spec.search.items()}
    rates = spec.search.get("learning_rate")
    if hidden_size and rates and spec.train.method == "lora":
        rate = prior_learning_rate(hidden_size)
        point["learning_rate"] = (
            rates.snap(rate) if isinstance(rates, Range) else min(rates, key=lambda choice: abs(np.log(choice / rate)))
        )
    return point


def _candidates(spec: Spec, number: int) -> list[Params]:
    """Seeded by the trial's number, so that nothing repeats after a resume. Some lie on the ranges' ends."""
    drawn = np.random.RandomState([spec.seed, number]).uniform(-0.1, 1.1, (CANDIDATES, len(spec.search))).clip(0, 1)
    return [
        {name: cube.value_at(dimension, at) for (name, dimension), at in zip(spec.search.items(), row, strict=True)}
        for row in drawn.tolist()
    ]


def _leaders(spec: Spec, trials: Sequence[Past]) -> list[int]:
    """Places in `trials`, best first at the second evaluation."""
    at = spec.sweep.evaluate_at[1]
    scores = {index: standing_at(spec, trial, at) for index, trial in enumerate(trials) if trial.state != "diverged"}
    return [index for _, index in sorted((score, index) for index, score in scores.items() if score is not None)]


def _finalist(spec: Spec, trials: Sequence[Past]) -> Iterator[Params]:
    """One of the best probes again, moved by a hair because no point is tried twice."""
    probes = trials[: spec.sweep.trials - evidence.FINALISTS]
    if len(probes) < spec.sweep.trials - evidence.FINALISTS:
        return
    stopped = [probes[index] for index in _leaders(spec, probes) if probes[index].state in ("pruned", "running")]
    for probe in stopped[len(trials) - len(probes) :]:
        for name, dimension in spec.search.items():
            if isinstance(dimension, Range) and dimension.size() == math.inf:
                at = cube.position(dimension, probe.params[name])[0]
                point = probe.params | {name: cube.value_at(dimension, at + math.copysign(0.002, 0.5 - at))}
                if all(contains(spec.search[key], value) for key, value in point.items()):
                    yield point
