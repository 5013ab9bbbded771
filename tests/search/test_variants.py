"""The search gives each variant a fair look, and pays for what a variant costs."""

import pytest

from sweeper.search import scheduler
from sweeper.search.budget import Ledger
from sweeper.store.records import TrialRecord
from tests.support.search import forgetful, spec_of, strict, study_of

X = {"low": 0.0, "high": 1.0}
MODELS = {"x": X, "model": {"one_of": {"small": {"rank": [1, 2]}, "large": {}}}}


def late_bloomer(params, at):
    """The large model is far behind until its second half."""
    return {"eval_loss": (params["x"] - 0.4) ** 2 + (1.2 + 0.1 / at if params["model"] == "small" else 0.5 / at**2)}


def complete(trials):
    return sorted(
        (trial for trial in trials if trial.state == "complete"),
        key=lambda trial: trial.history[-1].scores["eval_loss"],
    )


@pytest.mark.parametrize(
    "sweep",
    [
        {"budget": 4},
        {"trials": 8},
        {"trials": 14, "sampler": "tpe", "pruner": "median"},
        {"trials": 8, "sampler": "random", "pruner": "halving"},
        {"trials": 6, "sampler": {"class": "optuna.samplers.TPESampler"}, "pruner": "hyperband"},
        {"trials": 6, "sampler": "qmc"},
    ],
    ids=str,
)
def test_a_variant_that_starts_behind_still_wins_and_draws_only_its_own_names(sweep):
    trials = study_of(spec_of(MODELS, **sweep), late_bloomer)
    assert complete(trials)[0].params["model"] == "large" and len({trial.variant for trial in complete(trials)}) == 2
    assert all(("rank" in trial.params) == (trial.params["model"] == "small") for trial in trials)


@pytest.mark.parametrize("sampler", ["auto", "grid", "tpe"])
def test_a_finite_space_with_variants_is_used_up_without_a_repeat(sampler):
    trials = study_of(spec_of(MODELS | {"x": [0.1, 0.5]}, sampler=sampler, pruner="none"), late_bloomer)
    assert len({str(trial.params) for trial in trials}) == len(trials) == 6


def test_a_budget_counts_each_variants_cost_and_what_is_left_goes_to_the_cheap_one():
    trials = study_of(
        spec_of(MODELS, budget=1.9, sampler="random", pruner="none"), late_bloomer, {"small": 0.1, "large": 1.0}
    )
    assert [trial.params["model"] for trial in trials].count("large") == 1 and len(trials) == 10
    assert Ledger(1.9, trials).spent == pytest.approx(1.9)


def test_the_variant_that_a_worker_holds_goes_first_among_equals():
    spec = spec_of(MODELS, sampler="random", pruner="none")
    for held in spec.variants:
        done = [
            TrialRecord(n, {"x": 0.5} | variant.values, "complete", variant=variant.key)
            for n, variant in enumerate(spec.variants)
        ]
        assert scheduler.next_trial(spec, done, strict(loaded=[held.key])).params["model"] == held.values["model"]


@pytest.mark.parametrize("sampler", ["random", "tpe", {"class": "optuna.samplers.NSGAIISampler"}], ids=str)
def test_a_trial_on_the_pareto_front_is_not_pruned(sampler):
    sweep = {"trials": 12, "sampler": sampler, "pruner": "median", "direction": "minimize"}
    assert len(complete(study_of(spec_of(metric=["eval_loss", "forgotten"], **sweep), forgetful))) == 12
    assert len(complete(study_of(spec_of(**sweep), forgetful))) < 12
