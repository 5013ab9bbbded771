"""`auto`, on made-up curves of another family than the recorded ones."""

import dataclasses
import math
import statistics

import numpy as np
import pytest
import scipy
from pytest import approx

from benchmarks import replay
from sweeper.search.auto.gp import Forecast
from sweeper.search.auto.priors import best_learning_rate
from sweeper.search.scheduler import crowded_out, decide, next_trial
from sweeper.search.trials import Size
from sweeper.spec.settings import Train
from sweeper.spec.variants import PLAIN_KEY
from tests.support.search import AT, made_up_task, propose, spec_of, strict, with_curve


def study_of(task, seed, budget, count=math.inf, **more):
    return replay.replay(task, replay.spec_for(task, "auto", seed, count, budget), **more)


def regret(overfits, budget, count=math.inf, learns_from=None, **more):
    regrets = []
    for seed in range(3):
        task = made_up_task(seed, overfits)
        earlier = [learns_from(task, seed)] if learns_from else []
        trials = study_of(task, seed, budget, count, earlier=earlier, **more)
        assert replay.cost_of(trials) <= (budget or 10) and (budget or len(trials) == count)
        regrets.append(replay.winner_of(trials) / task.best - 1)
    return statistics.fmean(regrets)


@pytest.mark.integration
@pytest.mark.parametrize("how", [{}, {"slots": 8}, {"parks": False}], ids=str)
@pytest.mark.parametrize("overfits", [False, True])
def test_a_budget_is_kept_and_buys_a_winner_near_the_best(overfits, how):
    assert regret(overfits, 6, **how) < 0.02


@pytest.mark.integration
@pytest.mark.parametrize("parks", [False, True])
def test_without_a_budget_all_trials_start_for_under_half_the_compute(parks):
    assert regret(False, None, 24, parks=parks) < 0.02


@pytest.mark.parametrize("slots", [1, 3, 8])
@pytest.mark.parametrize("budget", [1, 1.5, 2.3])
def test_the_smallest_budgets_end_with_a_complete_trial(budget, slots):
    trials = study_of(made_up_task(0, False), 0, budget, slots=slots)
    assert replay.cost_of(trials) <= budget and any(trial.progress == 1 for trial in trials)


def test_stopped_at_half_its_budget_a_study_has_a_good_complete_trial():
    assert regret(False, 8, until=4) < regret(False, 4) + 0.005


def test_an_earlier_study_guides_although_its_scores_are_on_another_scale():
    def rescaled(task, seed):
        earlier = replay.earlier_study(task, seed, misleads=False)
        for point in (point for trial in earlier.trials for point in trial.history):
            point.scores["eval_loss"] = 500 + 40 * point.scores["eval_loss"]
        return earlier

    assert regret(False, 1, learns_from=rescaled) < regret(False, 1) / 3


@pytest.mark.integration
def test_evidence_overrules_a_misleading_study():
    assert regret(False, 8, learns_from=lambda task, seed: replay.earlier_study(task, seed, misleads=True)) < 0.02


@pytest.mark.parametrize(
    ("change", "factor"),
    [
        ({"method": "full"}, 0.1),
        ({"lora_r": 64}, 1),
        ({"lora_r": 64, "lora_alpha": "2r"}, 0.5),
        ({"batch_size": 64}, 2),
        ({"epochs": 32}, 0.5),
    ],
)
def test_the_prior_moves_as_published_sweeps_do(change, factor):
    assert best_learning_rate(Train(**change), {}, 4096, None) == approx(3e-4 * factor)


def test_the_first_learning_rate_suits_the_models_width_unless_the_names_are_a_scripts_own():
    spec = spec_of({"learning_rate": {"low": 1e-6, "high": 1e-2, "log": True}})
    wide, narrow, unknown = (
        propose(spec, [], strict(sizes={PLAIN_KEY: Size(hidden_size=size)})).params["learning_rate"]
        for size in (4096, 256, None)
    )
    assert (wide, narrow, unknown) == approx((3e-4, 1.2e-3, 1e-4), rel=0.3)


@pytest.mark.parametrize(("best", "within"), [(3e-6, 1.05), (6e-4 / 3, 1.01), (6e-4 * 3, 1.01)])
def test_evidence_overrules_a_prior_that_is_far_off_or_a_little(best, within):
    runs = [
        {"params": {"learning_rate": rate}, "curve": [[at, 1 / at + math.log(rate / best) ** 2 / 9] for at in AT]}
        for rate in np.geomspace(1e-6, 1e-2, 33)
    ]
    task = replay.Task({"hidden_size": 1024, "runs": runs})  # the prior is at 6e-4
    assert replay.winner_of(study_of(task, 0, 5)) < within * task.best


def test_the_fits_gradient_is_that_of_its_value():
    space = spec_of({"lr": {"low": 0.1, "high": 9.0, "log": True}, "b": ["p", "q"]}).search
    random = np.random.RandomState(0)
    seen = [
        ({"lr": lr, "b": b}, rung, random.rand()) for lr, b in ((0.2, "p"), (1, "q"), (7, "p")) for rung in range(3)
    ]
    forecast = Forecast(space, AT, seen, ())
    theta = forecast.theta_mean + random.normal(0, 0.3, len(forecast.theta_mean))
    numeric = scipy.optimize.approx_fprime(theta, lambda at: forecast.negative_log_posterior(at)[0], 1e-7)
    assert forecast.negative_log_posterior(theta)[1] == approx(numeric, abs=1e-4)


def test_a_trial_that_has_overfitted_completes_early_if_it_holds_the_best_score():
    others = [with_curve(3, 1.0, 2, 3, state="complete", number=number) for number in range(3)]
    stop = decide(spec_of(), with_curve(3, 0.9, 2, number=3), others, strict(parks=True))
    assert stop.state == "complete" and "worse than its best" in stop.reason


@pytest.mark.parametrize(("metric", "sign"), [("eval_loss", 1), ("accuracy", -1)])
@pytest.mark.parametrize(("parks", "state"), [(True, "paused"), (False, "pruned")])
def test_a_poor_trial_is_parked_where_that_works_and_a_good_one_goes_on(metric, sign, parks, state):
    def trial(number, *costs, **more):
        return with_curve(*(sign * cost for cost in costs), metric=metric, number=number, **more)

    spec = spec_of(metric=metric, budget=8)
    others = [trial(n, 4 + n, 3 + n, 2 + n, 1 + n, state="complete") for n in (3, 4)]
    assert decide(spec, trial(8, 30), others, strict(parks=parks)).state == state
    assert decide(spec, trial(1, 5), others, strict(parks=parks)) is None


def parked(number, *scores):
    return dataclasses.replace(with_curve(*scores, state="paused", number=number), parked=True)


def test_the_first_trial_waits_for_a_second_and_the_better_goes_on():
    spec = spec_of(budget=4)
    assert decide(spec, with_curve(5), [], strict(parks=True)).state == "paused"
    assert not isinstance(next_trial(spec, [parked(0, 5)], strict(parks=True)), int)
    assert decide(spec, with_curve(4, number=1), [parked(0, 5)], strict(parks=True)) is None
    assert next_trial(spec, [parked(0, 5), parked(1, 6)], strict(parks=True)) == 0


@pytest.mark.parametrize(
    ("settings", "parks"),
    [({"budget": 2}, True), ({"trials": 1}, True), ({"search": {"x": [0.0]}}, True), ({"budget": 4}, False)],
)
def test_the_first_trial_goes_on_where_a_second_cannot_be_had(settings, parks):
    assert decide(spec_of(**settings), with_curve(5), [], strict(parks=parks)) is None


def test_the_best_parked_trial_is_promoted_and_the_worst_make_room():
    trials = [
        parked(0, 9),
        parked(1, 5),
        parked(2, 3.5),
        with_curve(4, 3, 2, 1, state="complete", number=9),
        parked(4, 6),
    ]
    spec = spec_of(trials=5, keep_parked=2)
    assert next_trial(spec, trials, strict()) == 2
    assert {trial.number for trial in crowded_out(spec, trials, strict())} == {0, 4}
    assert next_trial(spec_of(trials=5, pruner="none"), trials, strict()) == 0
