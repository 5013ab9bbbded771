"""A study that goes on from an adapter starts as that adapter, and its weights load on the plain base."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from tests.support import objectives, reference, tiny
from tests.support.commands import cli, cli_json, write_spec
from tests.test_recipes import chat_answers
from tests.training.test_strategies import allow_cpu_fsdp

pytestmark = pytest.mark.objectives
ROWS = tiny.preferences(42)


@pytest.fixture(scope="module")
def supervised(models, tmp_path_factory):
    """In 4 bits, with new tokens, and on other layers than the studies that follow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("supervised"))
        sections = {
            "data": {"format": "chat", "columns": {"completion": "chosen"}},
            "model": {"chat_template": "chatml"},
        }
        train = {"target_modules": ["q_proj", "up_proj"], "use_rslora": True, "lora_r": 4, "lora_alpha": 3, "epochs": 2}
        return sweeper.run(objectives.spec_for(models("mistral"), "sft", ROWS, train=train, **sections))


def test_dpo_starts_at_the_supervised_winners_score_and_needs_its_folder_no_more(supervised):
    shutil.copytree(supervised.best().weights, "winner")
    sections = {
        "data": {"format": "chat"},
        "search": {"lora_r": [2, 6]},
        "train": {"target_modules": ["q_proj", "v_proj"]},
    }
    sweep = {"trials": 1, "select": "best", "metric": "eval_loss", "evaluate_at": [0.5]}
    study = sweeper.run(write_spec(objectives.spec_for("./winner", "dpo", ROWS, sweep=sweep, **sections)))
    assert study.spec.model.name == supervised.spec.model.name
    assert study.status()["baseline"]["eval_loss"] == approx(supervised.best().value, abs=1e-5)
    config = json.loads((file := Path("winner/adapter_config.json")).read_text())
    file.write_text(json.dumps(config | {"lora_alpha": 4}))
    assert "the adapter's weights" in cli("run", "spec.yaml", code=2).stderr
    shutil.rmtree("winner")
    cli("clean", "tiny")
    study, untuned = sweeper.resume("tiny", trials=2), reference.reload(supervised, supervised.best())
    assert min(trial.selected_at for trial in study.trials()) < 1
    for trial in study.trials():
        model, shown = reference.reload(study, trial), study.samples(trial.number)
        assert objectives.stored_scores(trial) == approx(objectives.scores(study, model, untuned), rel=1e-4, abs=1e-4)
        assert [row["outputs"][str(trial.number)] for row in shown] == chat_answers(study, shown, trial)
        assert shown[0]["untuned"] == supervised.samples()[0]["outputs"]["0"]
    done = cli_json("export", "tiny", "merged", "--merge", "--trial", study.best().number)
    assert done["merged_eval_loss"] == approx(done["eval_loss"], abs=1e-4)


@pytest.mark.parametrize(("strategy", "method"), [("zero3", "full"), ("fsdp", "lora")])
def test_a_sharded_or_full_trial_starts_from_the_adapter_too(supervised, monkeypatch, strategy, method):
    if strategy == "fsdp":
        allow_cpu_fsdp(monkeypatch)
    model = {"adapter": supervised.best().weights, "quantization": "none"}
    sections = {"data": {"format": "chat", "columns": {"completion": "chosen"}}, "train": {"method": method}}
    resources = tiny.on_ranks(2, strategy=strategy)
    spec = objectives.spec_for(supervised.spec.model.name, "sft", ROWS, model=model, resources=resources, **sections)
    study, exact = (
        sweeper.run(spec),
        type("Exact", (), {"spec": supervised.spec.with_settings({"model.quantization": "none"})}),
    )
    expected = reference.score(reference.reload(exact, supervised.best()), reference.examples_of(study, "eval"))
    assert study.status()["baseline"]["eval_loss"] == approx(expected, abs=1e-4)
    assert study.best().eval_loss == approx(reference.reloaded_score(study, study.best()), abs=1e-4)


def test_another_tools_adapter_with_its_own_ranks_and_a_whole_output_layer_is_kept_exactly(models):
    import peft
    import torch
    import transformers

    torch.manual_seed(1)
    config = {"rank_pattern": {"c_fc": 2}, "alpha_pattern": {"c_fc": 7}, "modules_to_save": ["lm_head"]}
    config = peft.LoraConfig(
        r=4, target_modules=["c_attn", "c_fc"], init_lora_weights=False, fan_in_fan_out=True, **config
    )
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(models("gpt2")), config)
    theirs.base_model.model.lm_head.modules_to_save["default"].weight.data *= 0.5
    theirs.save_pretrained("theirs")
    model = {"adapter": "./theirs", "quantization": "none"}
    study = sweeper.run(tiny.spec_for(models("gpt2"), tiny.write_jsonl("rows.jsonl", tiny.pairs(42)), model=model))
    examples = reference.examples_of(study, "eval")
    assert study.status()["baseline"]["eval_loss"] == approx(reference.score(theirs, examples), abs=1e-4)
    assert study.best().eval_loss == approx(reference.reloaded_score(study, study.best()), abs=1e-4)

    with pytest.raises(sweeper.InputError, match=r"cannot be used with .* has no layer transformer"):
        sweeper.run(tiny.spec_for(models("mistral"), "rows.jsonl", model=model, study="other"))
    config = json.loads((file := Path("theirs/adapter_config.json")).read_text())
    file.write_text(json.dumps(config | {"use_dora": True}))
    assert (
        "uses use_dora"
        in cli("check", write_spec(tiny.spec_for(models("gpt2"), "rows.jsonl", model=model)), code=2).stderr
    )
