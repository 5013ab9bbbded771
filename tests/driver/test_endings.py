"""A trial is complete only once its program has saved and ended well."""

import signal
import textwrap
from pathlib import Path

import pytest

import sweeper
from tests.support.commands import background, cli, cli_json, script_spec, states, trials, wait_for, workers

pytestmark = pytest.mark.faults

# Writes half of its model, and the rest after a while, or once the test has removed the file `hold`.
SAVE = """
with (Path(os.environ["SWEEPER_TRIAL_DIR"]) / "model").open("w") as model:
    print("half", end="", file=model, flush=True)
    Path("saving").touch()
    time.sleep(float(os.environ.get("SAVE_SECONDS", "0")))
    while Path("hold").exists():
        time.sleep(0.02)
    print(" and half", end="", file=model)
"""
ENDLESS = """
for step in range(1, 1000):
    if not sweeper.report_metrics(step / 1000, eval_loss=x - step / 1000):
        break
    time.sleep(0.1)
"""
# It overfits at once, so that `auto` ends it early with its first evaluation.
OVERFITTING = """
for progress, loss in ((0.125, 1), (0.25, 1.5), (0.5, 2.5), (1, 4)):
    if not sweeper.report_metrics(progress, eval_loss=loss + int(os.environ["SWEEPER_TRIAL"])):
        break
"""


def model_of(trial):
    return (Path(trial.weights) / "model").read_text()


def winner():
    return sweeper.open_study("demo").best()


@pytest.mark.parametrize("training", ["sweeper.report_metrics(1, eval_loss=x)", ENDLESS], ids=["done", "midway"])
def test_a_script_may_save_though_the_budgets_time_has_run_out(monkeypatch, training):
    monkeypatch.setenv("SAVE_SECONDS", "3")
    cli("run", script_spec(training + SAVE, sweep={"budget": "1s"}))
    assert model_of(winner()) == "half and half" and len(trials()) == 1


def test_a_script_that_was_told_to_end_early_and_then_crashes_does_not_win():
    said = cli("run", script_spec(ENDLESS + "sys.exit('cannot save')", sweep={"budget": "1s"}), code=1)
    assert states() == ["failed"] and "cannot save" in said.stdout


@pytest.mark.parametrize(
    ("training", "sweep"),
    [(OVERFITTING, {"budget": 1.5, "trials": 2}), (ENDLESS, {"budget": "1s"})],
    ids=["auto", "time"],
)
def test_a_script_that_is_killed_while_it_saves_an_early_end_is_run_again(training, sweep):
    spec = script_spec(training + SAVE, sweep=sweep)
    Path("hold").touch()
    with background("run", spec):
        wait_for(Path("saving").exists)
    wait_for(lambda: not workers())
    Path("hold").unlink()
    cli("run", spec)
    best = winner()
    assert (best.number, best.attempts, model_of(best)) == (0, 2, "half and half") and best.progress < 1


def test_a_better_trial_that_is_killed_while_it_saves_is_repeated_though_the_budget_is_spent():
    body = """
    number = int(os.environ["SWEEPER_TRIAL"])
    sweeper.report_metrics(1, eval_loss=2 - number)
    if number and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    cli("run", script_spec(textwrap.dedent(body) + SAVE, sweep={"budget": 2}))
    assert (winner().number, model_of(winner())) == (1, "half and half")


def test_ctrl_c_waits_for_a_script_that_is_saving_its_result():
    spec = script_spec("sweeper.report_metrics(1, eval_loss=x)" + SAVE)
    with background("run", spec, SAVE_SECONDS="2") as driver:
        wait_for(lambda: Path("saving").exists() and trials()[0].history)
        driver.send_signal(signal.SIGINT)
        assert driver.wait(60) == 130
    assert model_of(winner()) == "half and half" and winner().attempts == 1


def test_a_script_that_goes_on_after_it_was_told_to_end_has_the_score_of_what_it_saved():
    body = "for step in range(1, 9):\n    time.sleep(0.25)\n    sweeper.report_metrics(step / 8, eval_loss=9 - step)"
    best = cli_json("run", script_spec(body, sweep={"budget": "1s"}))["best"]
    assert (best["value"], best["selected_at"]) == (1, 1)
