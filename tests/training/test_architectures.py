"""Today's models train on the defaults, to the scores of a bare loop that is told by hand which layers to adapt."""

import json
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from tests.api.test_export import run_card
from tests.support import architectures, reference, tiny

pytestmark = pytest.mark.recipes

TARGETS = {
    "gemma3": r".*language_model\..*_proj",
    "gemma4": r".*language_model\..*(_proj|per_layer_input_gate|_projection)",
    "mistral3": r".*language_model\..*_proj",
    "llama4_text": r".*(self_attn|shared_expert)\..*_proj",
    "falcon_h1": r".*\.(?!out)[a-z]+_proj",
    "nemotron_h": r".*\.(?!out)[a-z]+_proj",
}


def run(folder, /, **sections):
    spec = tiny.spec_for(folder, tiny.write_jsonl("rows.jsonl", tiny.pairs(42)), **sections)
    return sweeper.run(spec | {"sweep": {}})


def assert_right(study, targets="all-linear", tolerance=1e-4):
    trial = study.best()
    assert study.verdict()["gain"] > 0.05
    assert trial.eval_loss == approx(reference.reloaded_score(study, trial), abs=tolerance)
    trained = reference.trained_score(study, {"target_modules": targets})
    assert trial.history[-1]["eval_loss"] == approx(trained, abs=tolerance)


def assert_its_card_loads_it(study, merge=False):
    done = sweeper.export(study, folder := f"out-{merge}", merge=merge)
    score = reference.score(run_card(folder, until="output = ")["model"], reference.examples_of(study, "eval"))
    assert score == approx(done["merged_eval_loss" if done["merged_into"] else "eval_loss"], abs=2e-4)


@pytest.mark.parametrize(
    ("kind", "ranks"), [*((kind, 1) for kind in architectures.CONFIGS), ("gemma3", 2), ("qwen3_moe", 2)]
)
def test_an_architecture_trains_to_the_score_of_a_bare_loop(kind, ranks):
    study = run(architectures.build(kind, "model"), resources=tiny.on_ranks(ranks))
    assert_right(study, TARGETS.get(kind, "all-linear"))
    if kind == "phi3":  # or the rotary scaling would be the same for all
        assert {len(example["input_ids"]) > 18 for example in reference.examples_of(study, "eval")} == {False, True}
    if ranks == 1 and kind in ("gemma3", "mistral3", "qwen3_moe"):
        assert_its_card_loads_it(study)
    if ranks == 1 and kind == "mistral3":
        assert_its_card_loads_it(study, merge=True)


def test_full_tuning_on_two_ranks_leaves_the_vision_tower_alone():
    folder = architectures.build("gemma3", "model")
    study = run(folder, train={"method": "full", "learning_rate": 1e-3}, resources=tiny.on_ranks(2))
    assert study.best().history[-1]["eval_loss"] == approx(reference.trained_score(study, {}), abs=1e-4)


def test_a_repository_that_offers_only_automodel_trains(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    study = run(architectures.with_own_code("model"), model={"trust_remote_code": True})
    assert_right(study)
    assert_its_card_loads_it(study)


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_a_checkpoint_that_can_be_dequantised_trains_on_the_defaults(method):
    study = run(architectures.quantized(method, "model"))
    assert study.spec.model.quantization == "none"
    assert_right(study)
    assert_its_card_loads_it(study)


def test_a_checkpoint_in_bitsandbytes_own_format_trains_as_it_is_stored(models):
    stored = sweeper.spec.load_spec(tiny.spec_for(models("mistral"), __file__, model={"quantization": "fp4"}))
    reference.load_base(stored).save_pretrained("model")
    tiny.build_tokenizer("mistral").save_pretrained("model")
    study = run("model")
    assert study.spec.model.quantization == "fp4"
    assert_right(study)
    assert_its_card_loads_it(study)


def test_experts_take_adapters_under_their_old_names_and_dropout_is_refused_before_any_trial():
    folder, names = architectures.build("qwen3_moe", "model"), ["q_proj", "gate_proj", "up_proj"]
    with pytest.raises(sweeper.InputError, match=r"PEFT cannot put these adapters.*dropout"):
        run(folder, train={"target_modules": names, "lora_dropout": 0.1})
    assert not Path("sweeps/tiny/trials").exists()
    study = run(folder, train={"target_modules": names})
    assert json.loads(Path(study.best().weights, "adapter_config.json").read_text())["target_parameters"]
    assert_right(study, names)
