"""A limit means the same to `select`, `best`, `export`, the report and Optuna."""

from pathlib import Path

import optuna
import pytest
from pytest import approx

import sweeper
from sweeper.spec import load_spec
from tests.support import reference, tiny
from tests.support.commands import cli, cli_json, script_spec, write_spec

HARMFUL = """
model = Path(os.environ["SWEEPER_TRIAL_DIR"]) / "model"
for progress, loss, harm in ((0.125, 4, 1), (0.25, 3, 2), (0.5, 2, 4), (1, 1, 8)):
    model.write_text(f"loss {loss}")
    sweeper.report_metrics(progress, eval_loss=loss, harm=harm)
"""
# The lower its loss, the larger it is.
SIZED = "sweeper.report_metrics(1, eval_loss=x, size=10 - x)"
# Its value is the number of evaluations so far. Its first call is the try on references.
COUNTING = """
from pathlib import Path
def harm(completions):
    with open("calls", "a") as calls:
        calls.write("x" * (len(completions) > 4))
    return [len(Path("calls").read_text())] * len(completions)
"""


def sized(most=None):
    limits = {"size": {"max": most}} if most else {}
    return script_spec(SIZED, search={"x": [1, 2, 3]}, sweep={"limits": limits, "sampler": "grid"})


def winners(*arguments, overrides=()):
    """The winner's x in `best`, `status`, the report and Optuna."""
    flags = [f"--set={override}" for override in overrides]
    study = sweeper.open_study(*arguments, overrides=overrides)
    cli("report", *arguments, *flags, "-o", "report.html")
    page = Path("report.html").read_text()
    return {
        cli_json("best", *arguments, *flags)["params"]["x"],
        cli_json("status", *arguments, *flags)["best"]["params"]["x"],
        *(trial.params["x"] for trial in study.trials() if f"Trial {trial.number} wins" in page),
        study.to_optuna().best_params["x"],
    }


def test_a_scripts_best_evaluation_within_the_limits_counts_and_its_weights_are_kept():
    cli("run", script_spec(HARMFUL, sweep={"trials": 1, "limits": {"harm": {"max": 5}}}))
    best = sweeper.open_study("demo").best()
    assert (best.value, best.selected_at, best.metrics["harm"]) == (2, 0.5, 4)
    assert Path(best.weights, "model").read_text() == "loss 2"
    assert Path("sweeps/demo/trials/0/past-limit/model").read_text() == "loss 1"


def test_a_script_that_saves_only_at_its_end_gets_no_weights_that_are_past_the_limit():
    body = HARMFUL.replace('    model.write_text(f"loss {loss}")\n', "") + "model.write_text('loss 1')"
    said = cli("run", script_spec(body, sweep={"trials": 1, "limits": {"harm": {"max": 5}}})).stdout
    assert sweeper.open_study("demo").best().weights is None and "must save before each report_metrics" in said


def test_the_last_evaluation_counts_under_select_last_even_if_it_is_past_a_limit():
    spec = script_spec(HARMFUL, sweep={"trials": 1, "select": "last", "limits": {"harm": {"max": 5}}})
    assert "its harm of 8 is above the limit of 5" in cli("run", spec, code=1).stderr.replace(".0000", "")


def test_a_score_on_a_bound_is_within_it_and_a_missing_score_is_not():
    body = "sweeper.report_metrics(1, eval_loss=x, **({'size': 0.1 + 0.2} if x > 1 else {}))"
    cli("run", script_spec(body, search={"x": [1, 2]}, sweep={"limits": {"size": {"max": 0.3}}}))
    assert winners("demo") == {2}


def test_a_limit_that_is_edited_or_set_holds_at_once_and_changes_nothing():
    cli("run", sized(8))
    assert winners("demo.yaml") == {2}
    assert winners(sized(7)) == {3}
    assert winners(sized()) == {1}
    assert winners("demo", overrides=["sweep.limits.size.max=7"]) == {3}
    assert winners(sized(8), overrides=["sweep.limits.size.max=9"]) == {1}
    assert "Every complete trial" in cli("best", sized(1), code=1).stderr
    cli("resume", "demo.yaml")
    assert winners("demo") == {2}


def test_a_limit_that_a_run_was_given_holds_until_the_file_is_edited():
    cli("run", sized(9), "--set", "sweep.limits.size.max=7")
    assert winners("demo.yaml") == {3}
    assert winners("demo.yaml", overrides=["sweep.limits.size.max=9"]) == {1}
    assert winners(sized(8)) == {2}


def test_optunas_own_tables_hold_the_limits_as_constraints(storage):
    def theirs():
        return optuna.load_study(study_name="demo", storage=storage.replace("postgresql:", "postgresql+psycopg:"))

    for most, x in ((8, 2), (7, 3), (None, 1)):
        cli("run", sized(most), "--storage", storage)
        assert theirs().best_params == {"x": x}
        assert [trial.constraints for trial in theirs().trials] == [
            {"size": 10 - trial.params["x"] - most} if most else {} for trial in theirs().trials
        ]


def test_confirm_tells_of_new_seeds_that_are_past_a_limit():
    body = """
    Path(f"seed-{os.environ['SWEEPER_SEED']}").touch()
    runs = len(list(Path().glob("seed-*")))
    sweeper.report_metrics(1, eval_loss=x + runs / 100, size=int(runs == 2))
    """
    cli("run", script_spec(body, sweep={"trials": 1, "limits": {"size": {"max": 0}}}))
    assert "On 1 of 2 new seeds, trial 0 was past a limit" in cli("confirm", "demo", "--seeds", 2).stdout


@pytest.mark.integration
def test_the_built_in_trainer_keeps_and_exports_its_best_weights_within_the_limits(models):
    Path("checks.py").write_text(COUNTING)
    sweep = {"select": "best", "evaluate_at": [0.25, 0.5, 0.75, 1], "limits": {"harm": {"max": "+3"}}}
    metrics = {"harm": {"scorer": "checks.py:harm", "direction": "minimize"}}
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(42))
    train = {"epochs": 4, "learning_rate": 1e-3}
    spec = tiny.spec_for(models("mistral"), rows, sweep=sweep, metrics=metrics, train=train)
    study = sweeper.run(write_spec(spec), quiet=True)
    best = study.best()
    assert [point["harm"] for point in best.history] == [2, 3, 4, 5] and best.history[3]["eval_loss"] < best.value
    assert best.value == best.history[2]["eval_loss"] == approx(reference.reloaded_score(study, best), abs=1e-4)

    assert "above the limit" in cli("export", "tiny", "out", "--set", "sweep.limits.harm.max=3", code=1).stderr
    spec["sweep"]["limits"] = {"harm": {"max": 3}}
    assert "above the limit" in cli("export", write_spec(spec), "out", code=1).stderr
    cli("export", "tiny", "out")
    (recipe,) = Path("out").glob("*.yaml")
    assert load_spec(recipe).sweep.limits["harm"].max == "+3"

    for answer in ("", "n"):
        asked = cli("clean", "tiny", "--keep-top", 0, input=answer, code=2)
        assert "the winner of tiny? [y/N]" in asked.stdout and "--yes" in asked.stderr and study.best().weights
    assert "[y/N]" not in cli("clean", "tiny", "--keep-top", 1).stdout
    assert cli_json("clean", "tiny", "--keep-top", 0, "--yes")["freed_bytes"] and not study.best().weights
