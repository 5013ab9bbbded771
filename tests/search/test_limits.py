"""The search learns where the limits are, and spends its budget within them."""

import math

import pytest

from sweeper.protocol.history import HistoryPoint
from sweeper.search import samplers
from sweeper.search.ranking import rank_trials
from sweeper.search.sampler_history import history_for
from sweeper.store.records import TrialRecord
from tests.support.search import forgetful, propose, spec_of, strict, study_of

SMALL = {"size": {"max": 0.3}}


def shrinking(params, at):
    """The lowest losses come with the largest sizes, and the first report shows the size."""
    return {"eval_loss": 1 + params["x"] + 0.1 / at, "size": 1 - params["x"]}


def winners(trials, is_within):
    complete = [trial for trial in trials if trial.state == "complete"]
    return [trial for trial in complete if any(is_within(point.scores) for point in trial.history)]


@pytest.mark.parametrize("parks", [True, False])
def test_a_small_budget_finds_a_winner_within_a_limit_that_the_first_report_shows(parks):
    for seed in range(6):
        trials = study_of(spec_of(seed=seed, budget=2.5, limits=SMALL), shrinking, parks=parks)
        assert winners(trials, lambda point: point["size"] <= 0.3), seed
        assert math.fsum(trial.progress for trial in trials) <= 2.5
        assert all(trial.progress <= 0.25 for trial in trials if trial.params["x"] < 0.7)


def test_the_search_spends_its_budget_within_a_limit():
    trials = study_of(spec_of(budget=6, limits={"forgotten": {"max": 0.25}}), forgetful)
    within = [trial.params["x"] for trial in winners(trials, lambda point: point["forgotten"] <= 0.25)]
    assert max(within) > 0.3 and math.fsum(trial.progress for trial in trials if trial.params["x"] > 0.6) < 2


@pytest.mark.parametrize("parks", [True, False])
@pytest.mark.parametrize(
    ("valid", "budget"),
    [(lambda at: at, 1), (lambda at: float(at == 1), 1), (lambda at: 1 if at == 1 else 0.5, 2.5)],
    ids=["rising", "zero until the end", "flat until the end"],
)
def test_a_limit_that_only_training_reaches_stops_no_winner(valid, budget, parks):
    def scores(params, at):
        return {"eval_loss": 1 + params["x"] + 0.1 / at, "valid": valid(at)}

    trials = study_of(spec_of(budget=budget, limits={"valid": {"min": 0.9}}), scores, parks=parks)
    assert winners(trials, lambda point: point["valid"] >= 0.9)


def test_a_limit_that_no_trial_keeps_still_leaves_a_complete_trial_within_the_budget():
    trials = study_of(spec_of(budget=4, limits={"size": {"max": -1}}), shrinking)
    assert [trial.state for trial in trials].count("complete") == 1
    assert math.fsum(trial.progress for trial in trials) <= 4


def test_to_the_search_a_trial_is_the_worse_the_further_past_a_limit_it_lies():
    trials = [
        TrialRecord(number, {"x": x}, "complete", progress=1, history=[HistoryPoint(1, shrinking({"x": x}, 1))])
        for number, x in enumerate([0.0, 0.3, 0.6, 0.8, 1.0])
    ]
    ranked = rank_trials(spec_of(limits=SMALL), trials, strict())
    ranked.sort(key=lambda trial: trial.final_cost)
    assert [trial.params["x"] for trial in ranked] == [0.8, 1.0, 0.6, 0.3, 0.0]
    assert all(trial.record.history[0].scores == shrinking(trial.params, 1) for trial in ranked)


def test_tpe_turns_to_the_side_of_the_limit_where_a_trial_can_win():
    points = [{"x": number / 20} for number in range(20)]
    trials = [
        TrialRecord(number, params, "complete", progress=1, history=[HistoryPoint(1, shrinking(params, 1))])
        for number, params in enumerate(points)
    ]
    drawn = []
    for seed in range(9):
        spec = spec_of(seed=seed, sampler="tpe", limits=SMALL)
        drawn.append(propose(spec, trials, strict()).params["x"])
    assert sorted(drawn)[1] > 0.6


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_sampler_is_told_of_a_breach_that_a_trial_shows_only_later():
    spec = spec_of(sampler="tpe", limits=SMALL)
    trial = TrialRecord(0, {"x": 0.1}, "running", optuna_attrs={"trial": {"noted": 1}})

    def constraints():
        trials = rank_trials(spec, [trial], strict())
        choice = samplers.choose("tpe", spec, trials, strict(), space=spec.space, fixed={})
        return history_for(choice, spec, trials)[0].constraints

    assert constraints() == {"limits": 0}
    trial.state = "complete"
    trial.history.append(HistoryPoint(1, shrinking(trial.params, 1)))
    assert constraints()["limits"] > 0
    assert trial.optuna_attrs == {"trial": {"noted": 1}}
