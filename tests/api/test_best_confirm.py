"""`best`, `confirm`, `export` and `trials --csv`."""

import csv
import io
import json
import os
import signal
import statistics
import subprocess
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from tests.support import hub_server, reference, tiny
from tests.support.commands import SWEEPER, background, cli, cli_json, script_spec, states, wait_for, write_spec

# On the study's seed, x=1 is lucky. On any other, x=2 is truly best.
LUCKY = """
seed = int(os.environ["SWEEPER_SEED"])
while Path("hold").exists() and seed % 1000 == 43:
    time.sleep(0.02)
truth = {1: 1.3, 2: 1.1, 3: 1.101, 4: float("nan"), 5: 9.0}[x]
sweeper.report_metrics(1, eval_loss=x / 10 if seed == 42 else truth + seed % 1000 % 3 / 100)
"""


@pytest.fixture(scope="module")
def tuned(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    spec = tiny.spec_for(
        models("mistral"),
        tiny.write_jsonl(folder / "rows.jsonl", tiny.pairs(70)),
        output_dir=str(folder),
        data={"test": 0.2},
        search={"learning_rate": [1e-4, 5e-3, 5.001e-3]},
        sweep={"keep_top": 2},
    )
    sweeper.run(spec)
    return spec


def test_best_gives_the_gain_with_its_interval_and_the_trials_that_are_worse(tuned):
    best = cli_json("best", write_spec(tuned))
    study = sweeper.open_study(tuned)
    low, high = best["loss_gain_interval"]
    assert 0 < low < best["gain"] < high and best["gain"] == approx(best["baseline"]["eval_loss"] - best["eval_loss"])
    slowest = min(study.trials(), key=lambda trial: trial.params["learning_rate"])
    assert best["compared"] == 3 and slowest.number not in best["tied"]
    assert f"{low:.4f} to {high:.4f}" in cli("best", "spec.yaml").stdout


@pytest.mark.parametrize(
    ("losses", "expected"),
    [("2, 1", ["still improving"]), ("1, 2", ["overfitted: eval_loss was 1.0000 at 50%"]), ("1, 1", [])],
)
def test_best_warns_of_the_winners_curve(losses, expected):
    body = f"for at, loss in zip((0.5, 1), ({losses})): sweeper.report_metrics(at, eval_loss=loss)"
    cli("run", script_spec(body, sweep={"trials": 1}))
    warnings = cli_json("best", "demo")["warnings"]
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))


@pytest.mark.integration
def test_confirm_overturns_a_lucky_winner_resumes_and_says_what_cannot_be_told_apart():
    cli("run", script_spec(LUCKY, search={"x": [1, 2, 3, 4, 5]}, sweep={"trials": 5}))
    numbers = {trial["params"]["x"]: trial["number"] for trial in cli_json("trials", "demo")}
    assert cli_json("best", "demo")["number"] == numbers[1]
    Path("hold").touch()
    with background("confirm", "demo", "--top", 4) as driver:
        wait_for(lambda: states("demo/confirm")[4] == "running")
        driver.send_signal(signal.SIGINT)
        assert driver.wait(60) == 130
    Path("hold").unlink()
    said = cli("confirm", "demo", "--top", 4).stdout
    assert said.count(" on cpu:0") == 8 and f"cannot be told apart from trial {numbers[3]}." in said
    assert f"Trial {numbers[4]} diverged on 3 of 3" in said
    best = cli_json("best", "demo")
    assert (best["number"], best["tied"]) == (numbers[2], [numbers[3]])
    half = 4.303 * 0.01 / 3**0.5  # Student's t for two degrees of freedom
    assert best["confirmation"]["finalists"][0]["interval"] == approx([1.11 - half, 1.11 + half], abs=1e-4)
    assert [(status["study"], status["done"]) for status in cli_json("studies")] == [("demo", 5)]
    assert "child study" in cli("resume", "demo/confirm", code=2).stderr
    cli("delete", "demo", "--yes")
    assert not Path("sweeps/demo").exists() and "No study" in cli("status", "demo/confirm", code=2).stderr


def test_confirm_refuses_a_script_that_ignores_the_seed():
    cli("run", script_spec())
    assert "SWEEPER_SEED" in cli("confirm", "demo", "--seeds", 2, code=1).stderr


@pytest.mark.integration
def test_confirm_retrains_on_new_seeds_and_scores_the_choice_on_the_test_set(tuned):
    study = sweeper.confirm(tuned, top=2, seeds=2)
    confirmed = study.verdict()["confirmation"]
    for finalist in confirmed["finalists"]:
        params = study.trial(finalist["number"]).params
        expected = [reference.trained_score(study, params, seed) for seed in finalist["seeds"]]
        assert finalist["scores"] == approx(expected, abs=1e-4) and finalist["mean"] == approx(
            statistics.mean(expected)
        )
    test = reference.examples_of(study, "test")
    assert len(test) == 14 and not [
        row for name in ("train", "eval") for row in reference.examples_of(study, name) if row in test
    ]
    assert confirmed["test"]["eval_loss"] == approx(
        reference.score(reference.reload(study, study.best()), test), abs=1e-4
    )
    assert sweeper.export(tuned, "out")["trial"] == confirmed["choice"]


@pytest.mark.integration
def test_a_merged_export_has_the_reported_loss_in_plain_transformers(tuned):
    import transformers

    done = cli_json("export", write_spec(tuned), "out", "--merge")
    study = sweeper.open_study(tuned)
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert done["merged_eval_loss"] == approx(reference.score(merged, reference.examples_of(study, "eval")), abs=1e-5)
    assert done["eval_loss"] == study.best().eval_loss == approx(done["merged_eval_loss"], abs=0.1)
    assert transformers.AutoTokenizer.from_pretrained("out").eos_token == "</s>"
    card = Path("out/README.md").read_text()
    assert f"{done['merged_eval_loss']:.4f}" in card and tuned["output_dir"] not in card
    assert "already exists" in cli("export", "spec.yaml", "out", code=2).stderr


@pytest.mark.integration
def test_an_exported_spec_trains_the_same_recipe_once(tuned):
    order = sorted(sweeper.open_study(tuned).trials(), key=lambda trial: trial.value)
    cli("export", write_spec(tuned), "out", "--trial", order[1].number)
    assert (
        Path("out/adapter_model.safetensors").read_bytes()
        == Path(order[1].weights, "adapter_model.safetensors").read_bytes()
    )
    (again,) = sweeper.run("out/sweep.yaml").trials()
    assert again.eval_loss == order[1].eval_loss
    assert "were not kept" in cli("export", "spec.yaml", "other", "--trial", order[2].number, code=2).stderr


@pytest.mark.integration
def test_only_push_to_hub_uploads_it_can_be_repeated_and_it_sends_no_local_path(tuned):
    with hub_server.Server() as hub:
        variables = os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_" + "x" * 34, "HF_HUB_DISABLE_XET": "1"}
        subprocess.run([*SWEEPER, "export", write_spec(tuned), "kept"], env=variables, check=True)
        assert not hub.requests
        for hub.refuses_commits in (True, False):
            push = [*SWEEPER, "export", "spec.yaml", "sent", "--push-to-hub", "tiny", "--json"]
            done = subprocess.run(push, env=variables, stdout=subprocess.PIPE, check=False)
            assert done.returncode == hub.refuses_commits
    assert "private" in json.dumps(hub.created) and json.loads(done.stdout)["pushed_to"] == "me/tiny"
    base = tuned["model"]["name"].encode()
    local = {path.name: path.read_bytes() for path in Path("sent").iterdir() if not path.name.startswith("sweep")}
    assert base in local["adapter_config.json"] and b"folder = 'me/tiny'" in hub.files["README.md"]
    assert hub.files == {name: content.replace(base, b"mistral") for name, content in local.items()}


def test_csv_holds_no_formula_and_keeps_numbers():
    choices = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", 'a;=1,"b"\n=2', "é", -0.5]
    cli("run", script_spec("sweeper.report_metrics(1, eval_loss=-1)", search={"x": choices}, sweep={"trials": 8}))
    rows = list(csv.DictReader(io.StringIO(cli("trials", "demo", "--csv").stdout_bytes.decode("utf-8-sig"))))
    assert {row["params.x"] for row in rows} == {*(f"'{text}" for text in choices[:5]), *choices[5:7], "-0.5"}
    assert {row["value"] for row in rows} == {"-1.0"}
