"""The memory estimate, through `plan`, on the shapes of real models."""

import json
from pathlib import Path

from tests.support.commands import cli_json, write_spec

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def plan_for(kind, sizes, *options):
    Path("model").mkdir()
    config = {"model_type": kind, "vocab_size": 32000, "tie_word_embeddings": False}
    Path("model/config.json").write_text(json.dumps(config | dict(zip(SIZES, sizes, strict=True))))
    spec = {"model": {"name": "model"}, "data": {"train": "none.jsonl"}, "resources": {"devices_per_trial": "all"}}
    spec["search"] = {"lora_r": [16, 64], "batch_size": [8, 100]}
    return cli_json("plan", write_spec(spec), "--longest", 2048, *options)


def test_plan_counts_mistral_7b_and_splits_its_batch():
    plan = plan_for("mistral", (4096, 14336, 32, 32, 8), "--gpus", 8, "--gpu-memory", "80GiB")
    small, large = plan["extremes"]
    assert (plan["parameters"], small["trainable_parameters"]) == (7_241_732_096, 41_943_040)
    assert (small["ranks"], small["micro_batch_size"], small["accumulation"]) == (8, 1, 1)
    passes = large["accumulation"]
    assert (
        8 * large["micro_batch_size"] * (passes - 1) < 100 <= 8 * large["micro_batch_size"] * passes and large["fits"]
    )


def test_plan_counts_llama_2_70b_and_finds_that_small_gpus_must_shard_it():
    plan = plan_for("llama", (8192, 28672, 80, 64, 8), "--gpus", 8, "--gpu-memory", "24GiB")
    fits = {found["strategy"]: found["fits"] for found in plan["strategies"]}
    assert plan["parameters"] == 68_976_648_192
    assert fits == {"ddp": False, "zero2": False, "fsdp": True, "zero3": True}
