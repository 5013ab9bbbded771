"""Changing one's mind: about the space, about a running study, about what stays on disk."""

from pathlib import Path

import optuna
import pytest

from tests.support.commands import GATED, background, cli, cli_json, script_spec, states, trials, wait_for, workers


def test_ranges_and_choices_may_change_and_the_history_carries_over(storage):
    spec = script_spec(search={"x": {"low": 0.1, "high": 0.2}, "kind": ["a", "b"], "r": [4, 8]})
    cli("run", spec, "--storage", storage)
    before = trials(storage=storage)
    changes = [
        "search.x={low: 0.5, high: 9, log: true}",
        "search.kind=[c, b]",
        "search.r={low: 16, high: 64}",
        "sweep.trials=6",
    ]
    cli("run", spec, "--storage", storage, *(f"--set={change}" for change in changes))
    after = trials(storage=storage)
    assert (after[:3], len(after)) == (before, 6)
    assert all(
        trial.params["x"] >= 0.5 and trial.params["kind"] in "cb" and trial.params["r"] >= 16 for trial in after[3:]
    )
    theirs = optuna.load_study(study_name="demo", storage=storage.replace("postgresql:", "postgresql+psycopg:"))
    assert [trial.params for trial in theirs.trials] == [trial.params for trial in after]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("seed=1", "seed: 42 -> 1"),
        ("sweep.direction=maximize", 'sweep.direction: "minimize" -> "maximize"'),
        ("search.y=[1, 2]", 'searched names: ["x"] -> ["x", "y"]'),
        ("sweep.evaluate_at=[0.5]", "sweep.evaluate_at"),
    ],
)
@pytest.mark.parametrize("command", [("run", "demo.yaml"), ("resume", "demo")], ids=["run", "resume"])
def test_a_change_to_what_defines_the_score_is_refused_with_the_difference(command, change, shown):
    cli("run", script_spec(sweep={"trials": 1}))
    assert shown in cli(*command, "--set", change, "--trials", 2, code=2).stderr
    assert cli_json("status", "demo")["trials"] == 1


def test_enqueue_retry_and_stop_work_while_the_study_runs():
    with background("run", script_spec(GATED, search={"x": {"low": 0.0, "high": 1.0}, "r": [4, 8]})) as driver:
        wait_for(lambda: trials()[0].progress == 0.5)
        assert "outside search.x: 0 to 1" in cli("enqueue", "demo", "x=2", code=2).stderr
        assert "not searched" in cli("enqueue", "demo", "y=1", code=2).stderr
        assert "will go on by itself" in cli("retry", "demo", 0, code=2).stderr
        assert cli_json("enqueue", "demo", "x=1e-2")["number"] == 1
        cli("stop", "demo", 0)
        wait_for(lambda: states() == ["stopped", "running"])
        assert "is running" in cli("delete", "demo", "--yes", code=2).stderr
        cli("retry", "demo", 0)
        cli("stop", "demo")
        assert driver.wait(60) == 0
    assert (states(), workers()) == (["stopped", "paused", "waiting"], {})
    Path("go").touch()
    cli("resume", "demo")
    first, enqueued, retried = trials()
    assert (enqueued.value, retried.retry_of, retried.params, retried.state) == (0.01, 0, first.params, "complete")


def test_delete_asks_first_and_leaves_other_studies_and_the_users_files(storage):
    for name in ("demo", "other"):
        cli("run", script_spec(name=name, sweep={"trials": 1}), "--storage", storage)
    Path("sweeps/demo/notes.txt").touch()
    assert "Nothing was deleted" in cli("delete", "demo", "--storage", storage, input="\n", code=2).stderr
    cli("delete", "demo", "--storage", storage, input="y\n")
    assert [study["study"] for study in cli_json("studies", "--storage", storage)] == ["other"]
    assert [path.name for path in Path("sweeps/demo").iterdir()] == ["notes.txt"]
    assert "New study" in cli("run", "demo.yaml", "--storage", storage).stdout


def test_clean_removes_what_ended_trials_left_and_nothing_else():
    cli("run", script_spec())
    left = Path("sweeps/demo/trials/0/attempt-1/checkpoint-3")
    left.mkdir()
    (left / "optimizer.pt").write_bytes(bytes(1000))
    before = trials()
    assert cli_json("clean", "demo") == {"freed_bytes": 1000}
    assert not left.exists() and trials() == before and cli("logs", "demo", 0).stdout


def test_logs_follow_ends_with_the_trial():
    with background("run", script_spec("print('early')\n" + GATED + "print('late')", sweep={"trials": 1})):
        wait_for(lambda: states() == ["running"])
        with background("logs", "demo", 0, "-f", log="followed") as follower:
            wait_for(lambda: "early" in Path("followed").read_text())
            Path("go").touch()
            assert follower.wait(60) == 0
    assert "late" in Path("followed").read_text()
