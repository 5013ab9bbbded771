"""Whatever was changed, moved or damaged, the same command goes on."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import optuna
import pytest

import sweeper
from sweeper.api.data import prepare_data
from tests.api.test_best_confirm import LUCKY
from tests.support import tiny
from tests.support.commands import (
    GATED,
    background,
    cli,
    cli_json,
    script_spec,
    states,
    trials,
    wait_for,
    write_spec,
)


def test_a_lone_trial_whose_score_worsens_runs_to_its_end():
    body = "for at, loss in ((0.125, 1), (0.25, 2), (1, 0.5)): sweeper.report_metrics(at, eval_loss=loss)"
    said = cli("run", script_spec(body, search={}, sweep={"pruner": "auto"})).stdout
    assert trials()[0].value == 0.5 and "could not judge" not in said


def test_new_choices_of_a_finished_space_are_tried_or_the_limit_is_named():
    spec = script_spec(search={"x": [1, 2]}, sweep={"trials": 5})
    cli("run", spec)
    assert cli_json("run", spec, "--set", "search.x=[3, 4]")["state"] == "finished"
    assert sorted(trial.params["x"] for trial in trials()) == [1, 2, 3, 4]
    cli("run", spec, "--set", "search.x=[4, 5, 6]")
    assert "add --trials" in cli("run", spec, "--set", "search.x=[7, 8]").stdout and len(trials()) == 5


def test_a_corrected_metric_scores_the_trials_that_reported_it(storage):
    body = "open('ran', 'a').write('x'); sweeper.report_metrics(1, accuracy=x)"
    cli("run", script_spec(body), "--storage", storage, code=1)
    best = cli_json("run", "demo.yaml", "--storage", storage, "--set", "sweep.metric=accuracy")["best"]
    found = trials(storage=storage)
    assert best["value"] == max(trial.params["x"] for trial in found) and Path("ran").read_text() == "xxx"
    theirs = optuna.load_study(study_name="demo", storage=storage.replace("postgresql:", "postgresql+psycopg:"))
    assert (theirs.best_trial.number, len(theirs.trials)) == (best["number"], 3)
    assert "could not be compared" in cli("run", "demo.yaml", "--storage", storage, code=2).stderr


@pytest.mark.integration
def test_a_corrected_model_runs_the_failed_trials_again(models):
    shutil.copytree(models("mistral"), "broken")
    Path("broken/model.safetensors").write_bytes(b"cut")
    spec = write_spec(tiny.spec_for("broken", tiny.write_jsonl("rows.jsonl", tiny.pairs(20))))
    cli("run", spec, code=1)
    done = cli_json("run", spec, "--set", f"model.name={models('mistral')}", "--set", "model.quantization=none")
    assert states("tiny") == ["complete"] and done["baseline"]["eval_loss"] > done["best"]["value"]


@pytest.mark.parametrize(
    "name", ["train.ids", "train.mask", "summary.json", "tokenizer/tokenizer.json", "manifest.json"]
)
def test_damaged_tokens_are_made_again(models, name):
    spec = tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", tiny.pairs(20)))
    file = prepare_data(spec).path / name
    whole = file.read_bytes()
    file.write_bytes(bytes(len(whole)))
    assert (prepare_data(spec).path / name).read_bytes() == whole


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move], ids=["copied", "moved"])
def test_a_project_runs_its_own_script_wherever_it_now_is(carry, monkeypatch):
    Path("first").mkdir()
    monkeypatch.chdir("first")
    cli("run", script_spec("sweeper.report_metrics(1, eval_loss=1)", sweep={"trials": 1}))
    monkeypatch.chdir("..")
    carry("first", "second")
    monkeypatch.chdir("second")
    Path("demo.py").write_text(Path("demo.py").read_text().replace("eval_loss=1", "eval_loss=2"))
    cli("resume", "demo", "--trials", 2)
    shutil.move("sweeps", "../alone")
    cli("resume", "demo", "--trials", 3, "--storage", "../alone/sweeper.db")
    assert [trial.value for trial in trials(storage="../alone/sweeper.db")] == [1, 2, 2]


def test_a_copy_of_a_running_study_leaves_the_originals_workers_alone(monkeypatch):
    with background("run", script_spec(GATED, sweep={"trials": 1}), SWEEPER_LEASE_SECONDS="2") as driver:
        wait_for(lambda: trials()[0].progress == 0.5)
        driver.send_signal(signal.SIGSTOP)
        shutil.copytree(".", "../copy-of-live", dirs_exist_ok=True)
        driver.send_signal(signal.SIGCONT)
        with monkeypatch.context() as patch:
            patch.chdir("../copy-of-live")
            Path("go").touch()
            assert cli_json("run", "demo.yaml")["done"] == 1
            shutil.rmtree("sweeps")
        Path("go").touch()
        assert driver.wait(60) == 0
    assert trials()[0].attempts == 1


def test_what_is_set_for_one_command_does_not_stick():
    spec = script_spec(LUCKY, search={"x": [1, 2]})
    cli("run", spec, "--set", "sweep.timeout=9h")
    before = sweeper.open_study("demo").spec
    assert before.sweep.timeout is None
    cli("resume", "demo", "--set", "sweep.timeout=9h")
    cli("confirm", "demo", "--seeds", 2, "--set", "resources.devices=cpu:2")
    assert sweeper.open_study("demo").spec == before


def test_enqueue_and_sync_go_by_the_spec_that_they_are_given():
    cli("run", script_spec(sweep={"trials": 1}))
    script_spec(search={"x": {"low": 0.0, "high": 5.0}}, wandb={"mode": "offline", "project": "later"})
    assert "outside search.x" in cli("enqueue", "demo", "x=4", code=2).stderr
    cli("enqueue", "demo.yaml", "x=4")
    cli("enqueue", "demo", "x=7", "--set", "search.x=[7]")
    cli("resume", "demo")
    assert [(trial.state, trial.params["x"]) for trial in trials()[1:]] == [("complete", 4), ("complete", 7)]
    assert cli_json("sync", "demo.yaml")["written"] >= 3 and sweeper.open_study("demo").spec.wandb.project == "later"


def test_python_takes_studies_dicts_numpy_and_names_in_any_script():
    spec = json.loads(Path(script_spec(LUCKY)).read_text()) | {"study": "हिन्दी-प्रयोग", "search": {"x": np.arange(1, 4)}}
    study = sweeper.run(spec, overrides={"sweep": {"trials": np.int64(1)}, "sweep.keep_top": np.int32(2)})
    assert (study.spec.sweep.pruner, study.spec.sweep.keep_top) == ("none", 2)
    study.retry(np.int64(0))
    study.enqueue(x=np.int64(3))
    assert len(sweeper.resume(study, trials=np.int64(4), overrides={"sweep.timeout": "1h"}).trials()) == 4
    assert sweeper.confirm(study, top=np.int64(2), seeds=np.int64(2)).verdict()["confirmation"]
    rates = sweeper.run(spec | {"study": "b", "search": {"x": [1], "rate": np.array([0.1], np.float32)}})
    assert rates.best().params["rate"] == 0.1
