"""Studies over models, data and methods: comparable scores, the right export, limits and preferences."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
from pytest import approx

import sweeper
from sweeper.api.data import prepare_variants
from tests.results.test_report import opened
from tests.support import reference, tiny
from tests.support.commands import cli, cli_json, script_spec, write_spec
from tests.support.wandb_server import offline_runs

ROWS = [row | {"completion": f"{row['completion']} é"} for row in tiny.pairs(60)]


def with_coarser_tokens(folder):
    """GPT-2's shape, with a tokenizer that knows no words."""
    from tokenizers import models

    tokenizer = tiny.build_tokenizer("gpt2")
    letters = {token: id for token, id in tokenizer.get_vocab().items() if id < 259}
    tiny.build_model("gpt2", folder, n_layer=1)
    tokenizer.backend_tokenizer.model = models.BPE(letters, [])
    tokenizer.save_pretrained(folder)
    return str(Path(folder).absolute())


def having_learnt(folder, text):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = tiny.build_tokenizer("mistral")
    ids = torch.tensor([tokenizer(text).input_ids])
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for _ in range(15):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained("learnt")
    tokenizer.save_pretrained("learnt")
    return "./learnt"


def spec_of(models, search, **sections):
    spec = tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", ROWS), search=search, **sections)
    spec["sweep"]["evaluate_at"] = [1]
    return spec


def bits_per_byte(study, trial, rows):
    import transformers

    as_its_variant = SimpleNamespace(spec=study.record().variant(study.snapshot().trials[trial.number].variant).spec)
    model = reference.reload(as_its_variant, trial)
    tokenizer = transformers.AutoTokenizer.from_pretrained(trial.weights)
    total = 0.0
    for row in rows:
        start = len(tokenizer(row["prompt"]).input_ids)
        ids = [*tokenizer(row["prompt"] + row["reference"]).input_ids, 1]
        total += float(
            reference.summed_loss(model.eval(), {"input_ids": ids, "labels": [-100] * start + ids[start:]})[0].detach()
        )
    return total / math.log(2) / sum(len(row["reference"].encode()) for row in rows)


def test_variants_share_whole_eval_rows_that_none_trains_on(models):
    letters = with_coarser_tokens("letters")
    more = tiny.write_jsonl("more.jsonl", [*ROWS, *tiny.pairs(9, seed=5)])
    recipes = {
        "words": {},
        "letters": {"model.name": letters, "data.max_length": 60, "data.too_long": "truncate"},
        "chat": {"data.format": "chat", "data.train": more},
    }
    said = []
    spec = spec_of(models, {"recipe": {"one_of": recipes}, "model.quantization": ["nf4", "none"]})
    by_label = prepare_variants(spec, (), None, said.append).by_label
    assert len(by_label) == 6 and len({prepared.path for prepared in by_label.values()}) == 3
    asked = [[question.columns for question in prepared.questions("eval", 99)] for prepared in by_label.values()]
    assert all(rows == asked[0] for rows in asked) and 2 < len(asked[0]) < 18
    assert f"same {len(asked[0])} eval rows. {18 - len(asked[0])} more are left out for all" in said[0]
    assert max(len((row["prompt"] + row["completion"]).encode()) for row in asked[0]) < 60
    for label, prepared in by_label.items():
        summary = prepared.summary_json()
        assert summary["overlap"] == 0 and summary["train"]["examples"] == 60 + 9 * ("chat" in label) - len(asked[0])
    assert cli("data", write_spec(spec)).stdout.count("\n== ") == 6
    assert (
        "Set sweep.metric to bits_per_byte"
        in cli("check", "spec.yaml", "--set", "sweep.metric=eval_loss", code=2).stderr
    )


@pytest.mark.objectives
def test_a_study_over_two_tokenizers_takes_more_variants_and_exports_the_right_base(models):
    shutil.copytree(models("bloom"), "broken")
    Path("broken/config.json").write_text(
        Path("broken/config.json").read_text().replace('"hidden_size": 64', '"hidden_size": 32')
    )
    recipes = {
        "lora": {"lora_r": [2, 4]},
        "full": {"model.name": with_coarser_tokens("letters"), "method": "full", "learning_rate": 1e-3},
    }
    sections = {"sweep": {"generation": {"samples": 18, "max_new_tokens": 2}}, "wandb": {"mode": "offline"}}
    spec = spec_of(
        models, {"recipe": {"one_of": recipes | {"broken": {"model.name": "./broken", "lora_r": [2, 4]}}}}, **sections
    )
    said = cli("run", write_spec(spec)).stdout
    study = sweeper.open_study("tiny")
    assert said.count("recipe=broken gets no more trials") == 1 and study.status()["state"] == "finished"
    assert sorted((trial.params["recipe"], trial.state) for trial in study.trials()) == [
        ("broken", "failed"),
        ("full", "complete"),
        *[("lora", "complete")] * 2,
    ]
    rows = study.samples()
    done = [trial for trial in study.trials() if trial.state == "complete"]
    for trial in done:
        assert trial.value == trial.metrics["bits_per_byte"] == approx(bits_per_byte(study, trial, rows), abs=1e-4)
    full = next(trial for trial in done if trial.params["recipe"] == "full")
    assert full.params == {
        "recipe": "full",
        "model.name": str(Path("letters").absolute()),
        "method": "full",
        "learning_rate": 1e-3,
    }
    assert [mirrored.params for mirrored in study.to_optuna().trials] == [trial.params for trial in study.trials()]
    configs = {
        run["config"]["recipe"]: run["config"] for run in offline_runs("sweeps/tiny") if "recipe" in run["config"]
    }
    assert (
        "lora_r" not in configs["full"]
        and configs["full"]["model"].endswith("letters")
        and configs["lora"]["quantization"] == "nf4"
    )
    verdict = study.verdict()
    by_label = {variant["variant"]: variant for variant in verdict["variants"]}
    assert (
        by_label["recipe=full"]["baseline"] != by_label["recipe=lora"]["baseline"]
        and by_label["recipe=broken"]["fault"]
    )
    assert [variant["tied"] for variant in verdict["variants"]] == [True, False, None] and "clearly behind" in said
    with opened("tiny") as page:
        assert page.locator("#variants tbody td:last-child").all_text_contents()[:2] == ["the winner", "clearly behind"]
    cli("export", "tiny", "full", "--trial", full.number)
    assert json.loads(Path("full/config.json").read_text())["model_type"] == "gpt2"
    assert cli_json("check", "full/sweep.yaml")["train"]["method"] == "full"

    recipes |= {"exact": {"model.quantization": "none"}, "short": {"data.max_length": 20, "data.too_long": "truncate"}}
    said = cli(
        "run", write_spec(spec | {"search": {"recipe": {"one_of": recipes}}}), "--set", "wandb.mode=disabled"
    ).stdout
    assert "recipe=short is left out" in said and "cannot answer all" in said
    assert [trial.params["recipe"] for trial in study.trials()[4:]] == ["exact"] and study.samples(4)[0][
        "prompt"
    ] == rows[0]["prompt"]
    cli("clean", "tiny")
    Path("rows.jsonl").unlink()
    assert "started" not in cli("resume", "tiny").stdout
    assert cli_json("score", "tiny", "--set", "metrics.chrf={}")["metrics"]["chrf"]["evaluations"] == 4 + 3
    done = cli_json("export", "tiny", "merged", "--merge", "--trial", 4)
    assert done["merged_value"] == approx(done["value"], abs=1e-4) and done["merged_into"] == "original"


@pytest.mark.objectives
def test_plan_smoke_and_confirm_cover_each_variant_and_two_studies_compare(models):
    spec = write_spec(spec_of(models, {"model.name": [models("mistral"), with_coarser_tokens("letters")]}))
    assert [run["params"]["model.name"].split("/")[-1] for run in cli_json("run", spec, "--smoke")["runs"]] == [
        "mistral",
        "letters",
    ]
    sizes = [plan["parameters"] for plan in cli_json("plan", spec)["variants"]]
    study = sweeper.run(spec, budget=2)
    assert [variant.parameters for variant in study.record().variants] == sizes
    assert 1 < study.status()["spent"] < 2 and max(trial.weight for trial in study.snapshot().trials) == 1
    assert len(sweeper.confirm(spec, top=1, seeds=2).verdict()["confirmation"]["finalists"][0]["scores"]) == 2
    (rows,) = Path("sweeps/tiny/tokens").glob("eval-*/eval")
    other = sweeper.run(spec_of(models, {}, study="other", model={"name": "./letters"}, data={"eval": str(rows)}))
    paired = cli_json("compare", "tiny", "other")[1]["against_first"]
    assert paired["metric"] == "bits_per_byte" and paired["interval"][0] < paired["gain"] < paired["interval"][1]
    assert paired["gain"] == approx(study.best().value - other.best().metrics["bits_per_byte"])
    assert "a gain of" in cli("compare", "tiny", "other").stdout and "mistral, letters" in cli("studies").stdout


@pytest.mark.integration
def test_a_learning_rate_that_forgets_does_not_win_and_best_says_why(models):
    Path("general.txt").write_text("Qz! Xj? 7919\n")
    base = having_learnt(models("mistral"), "Qz! Xj? 7919</s>")
    rates = [1e-6, 1.01e-6, 1e-2]
    sweep = {"metric": ["eval_loss", "general"], "limits": {"general": {"max": "+2%"}}, "first_is_reference": True}
    sweep |= {
        "start_from": [{"learning_rate": rate, "lora_r": rank} for rate, rank in zip(rates, (2, 8, 8), strict=True)],
        "trials": 3,
        "keep_top": 1,
    }
    metrics = {"general": {"kind": "loss", "data": "general.txt"}}
    said = cli(
        "run",
        write_spec(
            spec_of(
                models, {"learning_rate": rates, "lora_r": [2, 8]}, sweep=sweep, metrics=metrics, model={"name": base}
            )
        ),
    ).stdout
    study = sweeper.open_study("tiny")
    *gentle, forgetful = study.trials()
    assert forgetful.eval_loss < min(trial.eval_loss for trial in gentle) and forgetful.past_limit
    best = cli_json("best", "tiny")
    assert best["number"] != 2 and best["weights"] and best["number"] in best["pareto"] and 2 not in best["pareto"]
    assert "Trial 2 has a better eval_loss" in said and "above the limit of" in said and "+2% from the untuned" in said
    assert (
        best["reference"]["gain"] == approx(gentle[0].value - best["value"]) and "that you began with, trial 0" in said
    )
    assert [mirrored.values for mirrored in study.to_optuna().trials] == [
        [trial.value, trial.metrics["general"]] for trial in study.trials()
    ]
    assert cli_json("best", "tiny", "--prefer", "trainable_parameters")["number"] == (
        0 if 0 in best["tied"] else best["number"]
    )
    assert "Did you mean seconds" in cli("best", "tiny", "--prefer", "second", code=2).stderr
    assert "Every complete trial" in cli("run", "spec.yaml", "--set", "sweep.limits.general.max=0.1", code=1).stderr


@pytest.mark.integration
def test_a_scripts_variants_objectives_and_limits():
    body = """
    given = sweeper.params()
    assert given["kind"] != "broken"
    sweeper.report_metrics(1, eval_loss=x + given.get("extra", 0), size=1 / x if x < 3 else 9)
    """
    search = {"x": [1, 2, 3], "kind": {"one_of": {"plain": {}, "more": {"extra": [0.5]}, "broken": {}}}}
    sweep = {
        "metric": ["eval_loss", "size"],
        "direction": "minimize",
        "trials": 20,
        "limits": {"eval_loss": {"min": 1.2}},
    }
    said = cli("run", script_spec(body, search=search, sweep=sweep)).stdout
    study = sweeper.open_study("demo")
    best = cli_json("best", "demo")
    assert [trial.state for trial in study.trials()].count("failed") == 2 and said.count("gets no more trials") == 1
    assert best["params"] == {"x": 1, "kind": "more", "extra": 0.5}
    assert [study.trial(number).value for number in best["pareto"]] == [1.5, 2]
    theirs = optuna.load_study(study_name="demo", storage="sqlite:///sweeps/sweeper.db")
    assert sorted(mirrored.values for mirrored in theirs.best_trials) == [[1.5, 1], [2, 0.5]]
    assert theirs.metric_names == ["eval_loss", "size"]
    assert study.trial(study.enqueue(kind="more", x=2)).params["extra"] == 0.5
    with opened("demo") as page:
        assert (
            "Pareto front" in page.locator("h2").all_text_contents() and page.locator("#variants tbody tr").count() == 3
        )
    assert "not under search" in cli("check", "demo.yaml", "--set", "command=[python, '{extra}']", code=2).stderr
