import dataclasses
import itertools
import math
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import replay
from sweeper.protocol.messages import State
from sweeper.search.auto.acquisition import Acquisition
from sweeper.search.scheduler import decide, next_trial
from sweeper.search.trials import Context
from sweeper.spec.space import contains, space_size
from tests.support.search import UNIT, propose, prune_reason, simulate, spec_of, strict, with_curve

SAMPLERS = ["auto", "tpe", "random", "qmc", {"class": "optuna.samplers.NSGAIISampler", "args": {"population_size": 4}}]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_samples_have_the_right_types_and_stay_in_their_ranges(sampler):
    search = {
        "learning_rate": {"low": 1e-5, "high": 1e-1, "log": True},
        "lora_r": {"low": 4, "high": 64, "step": 4},
        "layers": {"low": 1, "high": 3},
        "drop": {"low": 0.0, "high": 0.3, "step": 0.1},
        "modules": [["q"], ["q", "v"], None],
    }
    points = [trial.params for trial in simulate(spec_of(search, sampler=sampler), 40, lambda params: params["drop"])]
    assert all(1e-5 <= point["learning_rate"] <= 1e-1 for point in points)
    assert sum(point["learning_rate"] < 1e-2 for point in points) > 12  # a tenth of the range, were it not log
    assert {repr(point["lora_r"]) for point in points} <= {str(rank) for rank in range(4, 65, 4)}
    assert {repr(point["layers"]) for point in points} == {"1", "2", "3"}
    assert {point["drop"] for point in points} == {0.0, 0.1, 0.2, 0.3}
    assert {repr(point["modules"]) for point in points} == {"['q']", "['q', 'v']", "None"}


@pytest.mark.parametrize("sampler", [*SAMPLERS, "grid"], ids=str)
def test_a_finite_space_is_covered_once_and_then_ends(sampler):
    trials = simulate(spec_of({"a": [1, 2, 3, 4], "b": {"low": 0, "high": 3}}, sampler=sampler), 99)
    assert sorted((trial.params["a"], trial.params["b"]) for trial in trials) == [
        (a, b) for a in range(1, 5) for b in range(4)
    ]


@pytest.mark.parametrize(("metric", "sign"), [("eval_loss", 1), ("accuracy", -1)])
def test_tpe_closes_in_on_the_optimum_in_either_direction(metric, sign):
    trials = simulate(spec_of(sampler="tpe", metric=metric), 50, lambda params: sign * abs(params["x"] - 0.8))
    assert sum(abs(trial.params["x"] - 0.8) < 0.15 for trial in trials[25:]) >= 14  # chance gives 7.5


@pytest.mark.parametrize("sampler", ["auto", "tpe"])
@pytest.mark.parametrize("ending", ["diverged", "oom", "failed"])
def test_the_sampler_learns_to_avoid_where_trials_die(sampler, ending):
    trials = simulate(
        spec_of(sampler=sampler), 50, lambda params: ending if params["x"] > 0.4 else (params["x"] - 0.2) ** 2
    )
    assert sum(trial.state == ending for trial in trials[20:]) <= 10  # chance gives 18


def test_start_from_comes_first_and_its_missing_names_are_sampled():
    trials = simulate(spec_of(UNIT | {"r": [8, 16]}, start_from=[{"x": 0.5, "r": 16.0}, {"x": 0.25}]), 3)
    assert repr(trials[0].params) == "{'x': 0.5, 'r': 16}"
    assert trials[1].params["x"] == 0.25 and trials[1].params["r"] in (8, 16)
    assert trials[2].params["x"] not in (0.5, 0.25)


def test_median_counts_running_peers_and_lines_them_up_by_progress():
    spec = spec_of(pruner="median")
    peers = [with_curve(1.0, at=[0.13]), with_curve(2.0, at=[0.2]), with_curve(3.0, 0.1, state="complete")]
    assert "worse than the median of 3 trials, 2" in prune_reason(spec, with_curve(2.5, at=[0.14]), peers)
    assert prune_reason(spec, with_curve(1.5, at=[0.14]), peers) is None
    assert prune_reason(spec, with_curve(99, at=[0.1]), peers) is None  # not at a fraction yet
    assert prune_reason(spec, with_curve(99, at=[0.14]), peers[:2]) is None


def test_halving_keeps_the_better_half_and_never_prunes_at_the_end():
    spec = spec_of(pruner="halving", metric="accuracy")
    peers = [with_curve(*[value] * 4, metric="accuracy") for value in (0.2, 0.4, 0.6)]
    assert prune_reason(spec, with_curve(0.5, metric="accuracy"), peers) is None
    assert "ranked 3 of 4" in prune_reason(spec, with_curve(0.3, metric="accuracy"), peers)
    assert prune_reason(spec, with_curve(0, 0, 0, 0, metric="accuracy"), peers) is None


@pytest.mark.parametrize("spec", [spec_of(pruner="none"), spec_of(UNIT | {"epochs": [1, 3]})])
def test_nothing_is_pruned_when_pruning_is_off_or_epochs_are_searched(spec):
    peers = [with_curve(*(value * math.exp(-step) for step in range(4)), state="complete") for value in range(1, 9)]
    assert prune_reason(spec, with_curve(99), peers) is None


def test_a_replay_searches_integers_as_lists_and_snaps_in_log_space():
    runs = [
        {"params": {"rate": rate, "rank": rank}, "curve": [[1, rate + rank]]} for rate in (1.0, 9.0) for rank in (64, 4)
    ]
    task = replay.Task({"runs": runs})
    assert task.space == {"rate": {"low": 1.0, "high": 9.0, "log": True, "integer": False}, "rank": [4, 64]}
    assert task.curve({"rate": 4.0, "rank": 15}) == [9.0 + 4] * 4


SCORES = st.one_of(
    st.none(),
    st.floats(-1e6, 1e6),
    st.integers(0, 3).map(lambda steps: 1.0 + steps * 2**-52),
    st.sampled_from([0.0, 1e-300, 1e300, -1e308]),
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(
    st.sampled_from([UNIT, {}, {"x": [1, 2, 3], "y": ["a", None]}]),
    st.sampled_from(["auto", "auto", "tpe", "random"]),
    st.sampled_from(["auto", "auto", "median", "halving", "hyperband"]),
    st.sampled_from([None, 3, "1h"]),
    st.lists(
        st.tuples(st.sampled_from([*get_args(State), "parked"]), st.lists(SCORES, max_size=4)), min_size=1, max_size=7
    ),
)
def test_no_history_stops_the_search(search, sampler, pruner, budget, pasts):
    spec = spec_of(search, sampler=sampler, pruner=pruner, budget=budget)
    trials = []
    context = Context(parks=True, warn=print)
    for state, scores in pasts:
        chosen = next_trial(spec, trials, context)
        assert not isinstance(chosen, int) or trials[chosen].state in ("waiting", "paused")
        if (proposal := propose(spec, trials, context)) is None:
            assert len(trials) == space_size(spec.search)
            break
        assert all(contains(spec.search[name], proposal.params[name]) for name in search)
        trial = dataclasses.replace(with_curve(*scores), number=len(trials), params=proposal.params)
        stop = decide(spec, trial, trials, context)
        assert stop is None or stop.state in ("pruned", "complete", "paused")
        trials.append(dataclasses.replace(trial, state=state.replace("parked", "paused"), parked=state == "parked"))


def test_nearly_equal_scores_need_no_fallback():
    scores = itertools.cycle([1.0, 1.0 + 2**-52, 1.0 + 2**-52])
    trials = simulate(spec_of(trials=12), 6, lambda params: next(scores))
    assert propose(spec_of(trials=12), trials, strict())


def test_a_sampler_or_pruner_that_fails_is_reported_and_decides_safely(monkeypatch):
    trials = simulate(spec_of(), 3)
    warned = []
    monkeypatch.setattr(Acquisition, "__init__", lambda *_, **__: 1 / 0)
    context = Context(warn=warned.append)
    poor = with_curve(9.0, number=3)
    assert 0 <= propose(spec_of(), trials, context).params["x"] <= 1
    assert decide(spec_of(), poor, trials, context) is None
    assert (
        next_trial(spec_of(budget=8), [*trials, dataclasses.replace(poor, state="paused", parked=True)], context) == 3
    )
    assert ["ZeroDivisionError" in line for line in warned] == [True] * 3
