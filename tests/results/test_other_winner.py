"""`best --by` names the best trial on another stored metric, within the limits, and says what that is worth."""

import pytest

import sweeper
from tests.support.commands import cli, cli_json, script_spec

SCRIPT = "sweeper.report_metrics(1, eval_loss=x, size=x, odd=x % 2, **({'accuracy': x / 10} if x != 2 else {}))"


@pytest.fixture
def study():
    sweep = {"trials": 4, "sampler": "grid", "limits": {"size": {"max": 3}}}
    return sweeper.run(script_spec(SCRIPT, search={"x": [1, 2, 3, 4]}, sweep=sweep))


def test_it_names_the_best_within_the_limits_and_changes_nothing(study):
    best = cli_json("best", "demo", "--by", "accuracy")
    assert (best["params"], best["metric"], best["value"], best["winner"]) == (
        {"x": 3},
        "accuracy",
        0.3,
        best["number"],
    )
    said = cli("best", "demo", "--by", "accuracy").stdout
    (unscored,) = [trial.number for trial in study.trials() if trial.params["x"] == 2]
    assert "Best by accuracy" in said and "The search aimed at eval_loss, and not at accuracy" in said
    assert f"There is no accuracy for trial {unscored}" in said
    assert cli_json("best", "demo", "--by", "accuracy", "--set", "sweep.limits.size.max=9")["params"] == {"x": 4}
    assert cli_json("best", "demo", "--by", "eval_loss") == cli_json("best", "demo")
    assert study.best().params == {"x": 1} and study.best(by="accuracy").params == {"x": 3}


def test_a_metric_that_names_no_winner_is_refused(study):
    assert "Did you mean accuracy?" in cli("best", "demo", "--by", "acuracy", code=2).stderr
    assert "higher or a lower odd" in cli("best", "demo", "--by", "odd", code=2).stderr
    assert "not both" in cli("best", "demo", "--by", "accuracy", "--prefer", "seconds", code=2).stderr
