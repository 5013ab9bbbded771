"""The memory estimate, through `plan`, on the shapes of real models."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from sweeper.sizing.estimate import Estimator, Layout
from sweeper.sizing.ladder import Rung
from sweeper.spec import load_spec
from sweeper.spec.trial import TrialSettings
from tests.driver.test_kinds import MISTRAL_7B
from tests.support.commands import cli_json, write_spec

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def config_of(kind, sizes, **more):
    return {
        "model_type": kind,
        "vocab_size": 32000,
        "tie_word_embeddings": False,
        **dict(zip(SIZES, sizes, strict=True)),
        **more,
    }


def plan_for(config, *options, search=None, resources=None):
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(config))
    spec = {"model": {"name": "model"}, "data": {"train": "none.jsonl"}, "resources": {"devices_per_trial": "all"}}
    spec["resources"] = resources or spec["resources"]
    return cli_json("plan", write_spec(spec | {"search": search or {}}), "--longest", 2048, *options)


@pytest.mark.integration
def test_plan_counts_mistral_7b_and_splits_its_batch():
    search = {"lora_r": [16, 64], "batch_size": [8, 100]}
    plan = plan_for(config_of("mistral", (4096, 14336, 32, 32, 8)), "--gpus", 8, "--gpu-memory", "80GiB", search=search)
    small, large = plan["extremes"]
    assert (plan["parameters"], small["trainable_parameters"]) == (7_241_732_096, 41_943_040)
    assert (small["ranks"], small["micro_batch_size"], small["accumulation"]) == (8, 1, 1)
    passes = large["accumulation"]
    size = large["micro_batch_size"]
    assert 8 * size * (passes - 1) < 100 <= 8 * size * passes and large["fits"]


@pytest.mark.integration
def test_llama_2_70b_fits_small_gpus_only_by_layers_since_sharding_first_loads_it_whole():
    plan = plan_for(config_of("llama", (8192, 28672, 80, 64, 8)), "--gpus", 8, "--gpu-memory", "24GiB")
    assert plan["parameters"] == 68_976_648_192
    assert [(row["strategy"], row["ranks"]) for row in plan["strategies"] if row["fits"]] == [("layers", 1)]
    fsdp = next(row for row in plan["strategies"] if row["strategy"] == "fsdp")
    assert fsdp["estimated_bytes"] > 68e9 / 2 and fsdp["estimated_parts"]["loading"]


@pytest.mark.integration
def test_plan_divides_a_shared_card_and_says_how_far_auto_may_go(monkeypatch):
    monkeypatch.setattr("sweeper.launchers.local.cores", lambda: 64)
    small = config_of("llama", (896, 4864, 24, 14, 2))
    options = ("--gpus", 2, "--gpu-memory", "80GiB")
    fixed = plan_for(small, *options, resources={"trials_per_device": 4})
    assert (fixed["most_trials_per_device"], fixed["trials_at_once"]) == (4, 8)
    assert fixed["extremes"][0]["estimated_bytes"] < 20 * 2**30
    auto = plan_for(small, *options, resources={"micro_batch_size": 4})
    each = auto["extremes"][0]["estimated_bytes"]
    assert auto["trials_at_once"] == 2 and 40 * 2**30 < auto["most_trials_per_device"] * each < 72 * 2**30


REAL = {
    "Mixtral-8x7B": (config_of("mixtral", (4096, 14336, 32, 32, 8), num_local_experts=8), 46_702_792_704),
    "Qwen3-30B-A3B": (
        config_of("qwen3_moe", (2048, 6144, 48, 32, 4), vocab_size=151936, head_dim=128)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        30_532_122_624,
    ),
    "Gemma-3-27B": (
        {
            "model_type": "gemma3",
            "text_config": config_of("gemma3_text", (5376, 21504, 62, 32, 16), vocab_size=262208, head_dim=128)
            | {"tie_word_embeddings": True},
            "vision_config": dict(zip(SIZES, (1152, 4304, 27, 16), strict=False))
            | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        },
        27_432_406_640,
    ),
}


@pytest.mark.recipes
@pytest.mark.parametrize("name", REAL)
def test_plans_counts_are_the_published_one_and_pefts(name):
    import peft
    import torch
    import transformers

    config, published = REAL[name]
    plan = plan_for(config, "--gpus", 1, "--gpu-memory", "80GiB")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("model"))
        targets = r".*language_model.*_proj" if "text_config" in config else "all-linear"
        trainable, _ = peft.get_peft_model(
            model, peft.LoraConfig(r=16, target_modules=targets)
        ).get_nb_trainable_parameters()
    (trial,) = plan["extremes"]
    assert (plan["parameters"], trial["trainable_parameters"]) == (published, trainable)
    in_4_bits = trial["estimated_parts"]["weights"] < published  # experts stay at two bytes each
    assert in_4_bits == (plan["expert_parameters"] == 0) == (name == "Gemma-3-27B")


def activations(shape=MISTRAL_7B, longest=4096, **model):
    spec = load_spec({"model": {"name": "any/model", "dtype": "bf16", **model}, "data": {"train": __file__}})
    estimator = Estimator(
        shape,
        TrialSettings.of(spec, {}),
        on_gpu=True,
        devices=1,
        device_bytes=80 * 2**30,
        longest=longest,
        target_share=1.0,
    )
    layout = Layout("gpu", ranks=1, rung=Rung(1, checkpointed_share=1.0))
    return estimator.training(layout)["activations"]


def test_the_estimate_counts_int8s_inputs_eager_attentions_weights_and_only_a_chunk_of_logits():
    assert activations(quantization="int8") - activations() == 4096 * 32 * (6 * 4096 + 14336) * 2
    assert activations(replace(MISTRAL_7B, eager_attention=True)) - activations() == 32 * 4096**2 * (4 + 2)
    assert activations(replace(MISTRAL_7B, vocabulary=262_144), 8192) - activations(longest=8192) < 2**28
