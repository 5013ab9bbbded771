"""Budgets and parking, through real runs of scripts that count their own training."""

import shutil
import signal
from pathlib import Path

import pytest

import sweeper
from sweeper.driver import parking
from sweeper.search.auto import policy
from sweeper.search.trials import Stop
from sweeper.tracking.terminal import picture
from tests.support.commands import (
    RESUMABLE,
    background,
    cli,
    cli_json,
    resumable_history,
    scores_of,
    script_spec,
    states,
    trials,
    trials_worth,
    wait_for,
    workers,
)


def resumable(body=RESUMABLE, slots=1, **sweep):
    return script_spec(body, resumable=True, resources={"devices": f"cpu:{slots}"}, sweep=sweep)


def promoted():
    return [trial for trial in trials() if "parked" in cli("logs", "demo", trial.number).stdout and trial.attempts > 1]


# A budget that the first trials can use up would leave it to the order of their reports whether any more start.
@pytest.mark.parametrize(("slots", "budget"), [(1, 4), (4, 7)])
def test_a_budget_is_kept_by_the_scripts_own_count_and_can_be_extended(slots, budget):
    spec = resumable(budget=budget, slots=slots)
    status = cli_json("run", spec)
    assert (status["state"], status["budget"], status["budget_unit"]) == ("finished", budget, "trials")
    assert budget - 1 < status["spent"] == trials_worth() <= budget and status["best"]["progress"] == 1
    assert set(states()) == {"complete", "pruned"} and len(trials()) > budget
    assert slots > 1 or promoted()  # side by side, the better trials may report first, and never have to wait
    assert all(scores_of(trial) == resumable_history(trial) and not trial.parked for trial in trials())
    kept = {path.parent.name for path in Path("sweeps/demo/trials").glob("*/checkpoint")}
    assert kept == {str(trial.number) for trial in trials() if trial.state == "complete"}

    assert "The budget is spent" in cli("run", spec).stdout and trials_worth() == status["spent"]
    raised = budget + 1.5
    cli("resume", "demo", "--budget", raised)
    cli("run", spec)
    assert raised - 1 < trials_worth() <= raised and f" of {raised} full trials spent" in cli("status", "demo").stdout
    seen = sweeper.open_study("demo").snapshot()
    assert f" of {raised} full trials spent" in picture(seen.study, seen.trials, 1).renderables[1].plain


@pytest.mark.integration
def test_a_budget_is_kept_through_kills():
    spec = resumable(budget=4, slots=2)
    for worth in (0.4, 1.3, 2.1):
        with background("run", spec, STEP_SECONDS="0.02"):
            wait_for(lambda worth=worth: Path("trained").exists() and trials_worth() > worth)
        wait_for(lambda: not workers())
    status = cli_json("run", spec)
    assert trials_worth() <= status["spent"] <= 4 and status["best"]["progress"] == 1
    assert all(scores_of(trial) == resumable_history(trial) for trial in trials())


def test_a_script_that_is_not_resumable_is_decided_at_once_and_pays_again_after_a_kill():
    kills_itself = "    if step == 7 and not os.path.isdir('killed'):\n        os.mkdir('killed')\n"
    kills_itself += "        os.kill(os.getpid(), signal.SIGKILL)\n"
    status = cli_json("run", script_spec(RESUMABLE + kills_itself, sweep={"budget": 4}))
    assert [trial.attempts for trial in trials()] == [2] + [1] * (len(trials()) - 1) and "pruned" in states()
    assert trials_worth() <= status["spent"] == 0.5 + sum(trial.progress for trial in trials()) <= 4


@pytest.mark.integration
@pytest.mark.parametrize(
    ("sweep", "flags", "count"),
    [
        ({"budget": 25}, [], 25),
        ({"budget": 30, "trials": 24}, [], 24),
        ({"budget": 2, "trials": 5}, [], 2),
        ({"budget": 9}, ["--trials", 3], 3),
    ],
)
def test_trials_count_beside_a_budget_only_if_they_are_written(sweep, flags, count):
    spec = script_spec("sweeper.report_metrics(1, eval_loss=x)", sweep=sweep | {"sampler": "random"})
    cli("run", spec, *flags)
    cli("resume", "demo", "--set", "sweep.keep_top=1")
    assert states() == ["complete"] * count


def test_a_budget_of_device_time_is_kept_and_ends_with_a_complete_trial(monkeypatch):
    monkeypatch.setenv("STEP_SECONDS", "0.05")
    status = cli_json("run", resumable(budget="8s", slots=2))
    assert (status["state"], status["budget"], status["budget_unit"]) == ("finished", 8 / 3600, "device_hours")
    assert status["best"] and 0.8 * trials_worth() < 3600 * status["spent"] < 9


def test_device_time_that_is_too_short_for_one_trial_gives_its_best_evaluation():
    body = "for step in range(1, 1000):\n    if not sweeper.report_metrics(step / 1000, eval_loss=x):\n        break\n"
    body += "    time.sleep(0.1)"
    best = cli_json("run", script_spec(body, sweep={"budget": "1s"}))["best"]
    assert (best["number"], best["reason"]) == (0, "ended early: the budget is spent") and len(trials()) == 1


@pytest.mark.integration
def test_parked_trials_are_shown_bounded_and_outlast_a_pause():
    spec = resumable(budget=100, keep_parked=2)
    with background("run", spec) as driver:
        wait_for(lambda: states().count("pruned") >= 2 and any(trial.parked for trial in trials()))
        driver.send_signal(signal.SIGINT)
        driver.wait(60)
    waiting = [trial for trial in cli_json("trials", "demo") if trial["parked"]]
    assert 1 <= len(waiting) == cli_json("status", "demo")["parked"] <= 2
    assert all(
        trial["state"] == "paused" and Path(f"sweeps/demo/trials/{trial['number']}/checkpoint/state").exists()
        for trial in waiting
    )
    cli("stop", "demo", waiting[0]["number"])
    assert not trials()[waiting[0]["number"]].parked
    cli("resume", "demo", "--budget", 1)
    assert set(states()) <= {"complete", "pruned", "stopped"}


def test_ctrl_c_costs_a_resumable_script_nothing():
    spec = resumable(trials=1)
    with background("run", spec, STEP_SECONDS="0.2") as driver:
        wait_for(lambda: trials()[0].history)
        driver.send_signal(signal.SIGINT)
        assert driver.wait(60) == 130
    assert 0 < trials()[0].progress == trials_worth() < 1 and not trials()[0].parked
    assert cli_json("run", spec)["spent"] == trials_worth() == 1
    assert scores_of(trials()[0]) == resumable_history(trials()[0])


def test_a_script_that_does_not_really_resume_is_told_so_and_the_study_ends():
    said = cli("run", resumable(RESUMABLE.replace("if saved.exists()", "if False"), budget=4)).stdout
    assert "a trial started over" in said and cli_json("status", "demo")["spent"] == trials_worth()
    assert all(scores_of(trial) == resumable_history(trial) for trial in trials())


def test_an_enqueued_trial_runs_to_its_end_although_the_budget_is_spent():
    cli("run", resumable(budget=1))
    cli("enqueue", "demo", "x=1.0")
    cli("resume", "demo")
    assert [(trial.state, trial.progress) for trial in trials()] == [("complete", 1)] * 2


def test_trials_that_cost_nothing_do_not_run_for_ever():
    spec = script_spec("sweeper.report_metrics(0, eval_loss=x)", sweep={"budget": 2, "sampler": "random"})
    assert "20 trials in a row ended with no progress" in cli("run", spec, code=1).stderr


@pytest.mark.parametrize("lack", ["time", "disk"])
def test_where_parking_costs_too_much_trials_are_decided_at_once(monkeypatch, lack):
    if lack == "time":
        monkeypatch.setattr(parking, "ALWAYS_CHEAP_SECONDS", 0.5)
    else:
        full = shutil.disk_usage(".")._replace(free=9)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    said = cli("run", resumable(RESUMABLE + "time.sleep(0.5 * (not goes_on))", budget=3)).stdout
    assert "pruned instead of parked" in said and said.count(" parked: ") == 1 and states().count("pruned") > 1


@pytest.mark.parametrize("loss", ["removed", "emptied"])
def test_a_lost_checkpoint_does_not_overspend_the_budget(monkeypatch, loss):
    """The second trial is parked halfway. The budget pays for its other half, but not for all of it again."""
    judge = policy.judge

    def park_the_second_trial(spec, trial, budget, context):
        if (trial.number, trial.record.attempts) != (1, 1):
            return judge(spec, trial, budget, context)
        return Stop("paused", "it is halfway") if trial.progress >= 0.5 else None

    def promote_without_its_checkpoint(spec, budget, context):
        for trial in budget.promotable():
            checkpoint = Path(f"sweeps/demo/trials/{trial.number}/checkpoint")
            shutil.rmtree(checkpoint, ignore_errors=True)
            if loss == "emptied":
                checkpoint.mkdir()
            return trial
        return None

    monkeypatch.setattr(policy, "judge", park_the_second_trial)
    monkeypatch.setattr(policy, "promoted", promote_without_its_checkpoint)
    status = cli_json("run", resumable(budget=2))
    assert status["spent"] == trials_worth() == 1.5 and states() == ["complete", "pruned"]


def test_a_first_trial_that_diverges_leaves_the_rest_of_the_budget_to_a_winner():
    diverging = RESUMABLE.replace(
        "total**-0.25", "(total**-0.25 if int(os.environ['SWEEPER_TRIAL']) else float('nan'))"
    )
    status = cli_json("run", resumable(diverging, budget=1))
    assert states()[0] == "diverged" and status["best"]["progress"] >= 0.5 and trials_worth() <= 1


def test_a_finished_study_goes_on_when_its_budget_is_raised_by_exactly_one_trial():
    spec = script_spec("sweeper.report_metrics(1, eval_loss=x)", sweep={"budget": 2})
    assert cli_json("run", spec)["spent"] == 2
    assert cli_json("resume", "demo", "--budget", 3)["spent"] == 3
    assert states() == ["complete"] * 3
