"""Whole studies of a user's own script, through the commands."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
from pytest import approx

import sweeper
from tests.support.commands import (
    BOWL,
    GATED,
    ROOT,
    background,
    cli,
    cli_json,
    pretend_gpus,
    script_spec,
    states,
    trials,
    wait_for,
    workers,
)

FIELDS = """number state params value eval_loss perplexity metrics eval_tokens progress selected_at history world_size
micro_batch_size attempts retry_of seconds tokens_per_second peak_memory_bytes weights error"""


def test_a_study_is_stored_and_optuna_opens_it(storage):
    cli("run", script_spec(sweep={"trials": 4}), "--storage", storage)
    trials = cli_json("trials", "demo", "--storage", storage)
    assert [trial["value"] for trial in trials] == approx([(trial["params"]["x"] - 0.3) ** 2 + 1 for trial in trials])
    assert set(FIELDS.split()) <= set(trials[0])
    best = cli_json("best", "demo.yaml", "--storage", storage)
    assert best["value"] == min(trial["value"] for trial in trials)
    theirs = optuna.load_study(study_name="demo", storage=storage.replace("postgresql:", "postgresql+psycopg:"))
    assert [(trial.number, trial.params, trial.value) for trial in theirs.trials] == [
        (t["number"], t["params"], t["value"]) for t in trials
    ]
    assert (theirs.best_trial.number, list(theirs.best_trial.intermediate_values)) == (
        best["number"],
        [125000, 250000, 500000, 1000000],
    )
    status = cli_json("status", "demo", "--storage", storage)
    assert (status["state"], status["done"], cli_json("studies", "--storage", storage)) == ("finished", 4, [status])


def test_running_again_continues_and_a_finished_study_trains_nothing():
    spec = script_spec("open('ran', 'a').write('x')\n" + BOWL)
    assert "New study demo" in cli("run", spec).stdout
    assert "Continuing demo" in cli("run", spec).stdout
    assert Path("ran").read_text() == "xxx"
    cli("run", spec, "--trials", 5)
    cli("run", spec)
    assert cli_json("status", "demo")["trials"] == 5
    Path(spec).unlink()
    assert cli_json("resume", "demo", "--trials", 7)["done"] == 7
    assert len({trial.params["x"] for trial in trials()}) == len(Path("ran").read_text()) == 7


def test_the_python_api_takes_a_dict(capsys):
    study = sweeper.run(json.loads(Path(script_spec()).read_text()) | {"study": "api"}, quiet=True)
    assert sweeper.open_study("api", storage="sqlite:///sweeps/sweeper.db").best() == study.best()
    assert (len(study.trials()), capsys.readouterr().out) == (3, "")


def test_values_reach_the_script_as_arguments_with_no_shell_in_the_specs_folder(tmp_path, monkeypatch):
    body = "print(sys.argv[1:], Path.cwd(), os.environ['SWEEPER_PARAMS'])\nsweeper.report_metrics(1, eval_loss=1)"
    command = ["python", "demo.py", "--text={text}", "{{text}}", "{rate}"]
    script_spec(body, command=command, search={"text": ["$(id); [red]a b"], "rate": [1e-5]})
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("run", "../demo.yaml")
    assert f"""['--text=$(id); [red]a b', '{{text}}', '1e-05'] {tmp_path} {{"text": """ in cli("logs", "demo", 0).stdout
    assert "[red]a b" in cli("trials", "demo").stdout


@pytest.mark.parametrize("loss", ["float('nan')", "float('inf')", "-float('inf')", "1e6"])
def test_a_diverged_trial_is_told_to_stop_and_never_wins(loss):
    body = f"""
    sweeper.report_metrics(0.25, eval_loss=1 - x)
    print("go on:", sweeper.report_metrics(0.5, eval_loss={loss} if x else 1))
    sweeper.report_metrics(1, eval_loss=1 - x)
    """
    cli("run", script_spec(body, search={"x": [0, 0.9]}, sweep={"start_from": [{"x": 0.9}]}))
    assert [(trial["state"], trial["value"]) for trial in cli_json("trials", "demo")] == [
        ("diverged", None),
        ("complete", 1),
    ]
    assert "go on: False" in cli("logs", "demo", 0).stdout
    assert optuna.load_study(study_name="demo", storage="sqlite:///sweeps/sweeper.db").best_trial.number == 1


def test_only_rank_0_counts_and_every_rank_hears_the_decision():
    body = """
    if "RANK" not in os.environ:
        ranks = [subprocess.Popen([sys.executable, __file__], env=os.environ | {"RANK": rank}) for rank in "01"]
        sys.exit(max(rank.wait() for rank in ranks))
    for progress in (0.25, 0.5, 1):
        if not sweeper.report_metrics(progress, eval_loss=x + 5 * int(os.environ["RANK"])):
            print(f"rank {os.environ['RANK']} stopped at {progress}")
            break
    """
    cli("run", script_spec(body, search={"x": [1, 2]}, sweep={"pruner": "halving", "start_from": [{"x": 1}]}))
    assert [(trial.state, trial.value) for trial in trials()] == [("complete", 1), ("pruned", 2)]
    log = cli("logs", "demo", 1).stdout
    assert "rank 0 stopped at 0.25" in log and "rank 1 stopped at 0.25" in log and "only the better half" in log


@pytest.mark.parametrize(("select", "value", "at"), [("best", 0.9, 0.5), ("last", 0.7, 1.0)])
def test_select_chooses_the_evaluation_that_gives_every_metric(select, value, at):
    body = (
        "for at, score in ((0.25, 0.1), (0.5, 0.9), (1, 0.7)): sweeper.report_metrics(at, accuracy=score, eval_loss=at)"
    )
    cli("run", script_spec(body, search={}, sweep={"metric": "accuracy", "select": select}))
    (trial,) = trials()
    assert (trial.value, trial.selected_at, trial.eval_loss, trial.metrics) == (value, at, at, {"accuracy": value})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("pass", "exited without reporting eval_loss"),
        ("sweeper.report_metrics(1, loss=1)", "It reported: loss"),
        ("sweeper.report_metrics(500, eval_loss=1)", "fraction of training done"),
        ("sweeper.report_metrics(1, eval_loss=1); {}['typo']", "KeyError: 'typo'"),
        ("os.abort()", "SIGABRT"),
    ],
)
def test_three_failures_in_a_row_halt_the_run_with_the_scripts_own_error(body, words):
    message = cli("run", script_spec(body, sweep={"trials": 9}), code=1).stderr
    assert "3 trials in a row" in message and words in message and "trials/2/rank-0.log" in message
    assert states() == ["failed"] * 3


@pytest.mark.cold
def test_ctrl_c_ends_every_process_and_the_study_resumes_to_the_trials_asked_for():
    body = "subprocess.Popen(['sleep', '300'], start_new_session=True)\n" + GATED
    with background("run", script_spec(body, resources={"devices": "cpu:2"})) as driver:
        wait_for(lambda: [trial.progress for trial in trials()] == [0.5, 0.5])
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(60) == 130
    assert (workers(), states()) == ({}, ["paused", "paused"])
    assert "Continue with: sweeper resume demo" in Path("driver.log").read_text()
    Path("go").touch()
    cli("resume", "demo")
    assert [(trial.state, trial.attempts, len(trial.history)) for trial in trials()] == [
        ("complete", n, 2) for n in (2, 2, 1)
    ]
    assert workers() == {}


def test_trials_run_side_by_side_on_disjoint_gpus_and_their_own_ports(monkeypatch):
    pretend_gpus(monkeypatch, 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3")
    with background("run", script_spec(GATED, resources={"devices_per_trial": 2})):
        wait_for(lambda: [trial.progress for trial in trials()] == [0.5, 0.5])
        given = {(variables["CUDA_VISIBLE_DEVICES"], variables["MASTER_PORT"]) for variables in workers().values()}
    assert sorted(devices for devices, _ in given) == ["5,4", "7,6"] and len({port for _, port in given}) == 2
    assert "1 of 5 devices will sit idle" in Path("driver.log").read_text()


def test_mistral7b_without_a_gpu_or_without_the_model_points_to_the_quickstart(monkeypatch):
    spec = ROOT / "search_spaces/mistral7b.yaml"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    message = cli("run", spec, code=2).stderr
    assert "needs a GPU" in message and "quickstart" in message
    pretend_gpus(monkeypatch, 1)
    with background("run", spec, HF_HUB_OFFLINE="1", HF_HOME="empty") as driver:
        assert driver.wait(60) == 2
    assert "hf auth login" in Path("driver.log").read_text() and "quickstart" in Path("driver.log").read_text()
    assert not Path("sweeps").exists()


def test_a_moved_output_folder_still_opens_and_a_strangers_folder_is_not_overwritten():
    cli("run", script_spec())
    shutil.move("sweeps", "moved")
    assert "complete" in cli("logs", "demo", 0, "--storage", "moved/sweeper.db").stdout
    assert (
        "holds the trials of a study"
        in cli("run", "demo.yaml", "--set", "output_dir=moved", "--storage", "new.db", code=2).stderr
    )


def test_unknown_studies_and_trials_are_named_and_looking_creates_nothing():
    assert "No study called demo" in cli("status", "demo", code=2).stderr
    assert cli_json("studies") == [] and not Path("sweeps").exists()
    cli("run", script_spec())
    assert "Did you mean demo?" in cli("best", "dmeo", code=2).stderr
    assert "Its trials are 0 to 2" in cli("logs", "demo", 3, code=2).stderr


def test_importing_sweeper_and_looking_at_a_study_load_no_torch():
    cli("run", script_spec())
    code = """
import sys, sweeper, sweeper.cli
for command in ("status", "trials", "best"):
    sweeper.cli.main([command, "demo"], standalone_mode=False)
print(sorted({"torch", "transformers", "wandb"} & set(sys.modules)))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("[]\n")
