"""`plan`, `run --smoke`, `doctor`, `init`, the schema, completion and the batch script."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import sweeper
from sweeper.spec import load_spec, reference
from tests.support import tiny
from tests.support.commands import ROOT, cli, cli_json, script_spec, write_spec
from tests.test_tokens import dump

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


def test_smoke_tries_the_extremes_for_a_few_steps_and_makes_no_study(models):
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(200))
    search = {"lora_r": [16, 2, 4], "batch_size": {"low": 2, "high": 9}}
    found = cli_json("run", write_spec(tiny.spec_for(models("mistral"), rows, search=search)), "--smoke")
    assert [list(run["params"].values()) for run in found["runs"]] == [[16, 9], [2, 2]]
    assert all("step 4/4" in Path(f"sweeps/tiny/smoke/trials/{n}/rank-0.log").read_text() for n in (0, 1))
    examples = dump(write_spec(tiny.spec_for(models("mistral"), rows)), "train")
    epoch = [sum(len(row["input_ids"]) for row in examples) / run["tokens_per_second"] for run in found["runs"]]
    evaluating = [
        trial.eval_seconds for trial in sweeper.open_study("tiny/smoke", "sweeps/tiny/smoke/smoke.db").snapshot().trials
    ]
    assert found["projected_seconds"] == pytest.approx(24 * (sum(epoch) + 4 * sum(evaluating)) / 2)
    assert found["projected_disk_bytes"] > 3 * 4 * 32768  # three sets of rank-16 adapters
    assert cli_json("studies") == []


def test_doctor_names_what_is_wrong(monkeypatch):
    spec = script_spec(wandb={})
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
    command = [
        sys.executable,
        "-m",
        "sweeper",
        "doctor",
        spec,
        "--json",
        "--storage",
        "postgresql://a:hush@127.0.0.1:9/b",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    found = {row["check"]: row for row in json.loads(done.stdout)}
    assert [found[name]["state"] for name in ("versions", "hub", "wandb", "store")] == [
        "ok",
        "warning",
        "warning",
        "problem",
    ]
    assert done.returncode == 1 and "no API key" in found["wandb"]["detail"] and "hush" not in done.stdout


def test_init_fits_a_spec_to_the_model_and_the_data(models):
    rows = [{"in": row["prompt"], "out": row["completion"]} for row in tiny.pairs(400)]
    arguments = ["init", "new", "--model", models("gpt2"), "--data", tiny.write_jsonl("my: rows.jsonl", rows)]
    assert "columns" in cli(*arguments, code=2).stderr
    cli(*arguments, "--columns", "prompt=in,completion=out")
    data, summary = load_spec("new/sweep.yaml").data, cli_json("data", "new/sweep.yaml")
    assert (data.max_length, summary["train"]["examples"], summary["notes"]) == (64, 256, [])


@pytest.mark.parametrize("path", sorted(ROOT.glob("search_spaces/*.yaml")), ids=lambda path: path.stem)
def test_the_schema_accepts_each_shipped_spec_and_refuses_mistakes(path):
    schema, spec = json.loads(cli("schema").stdout), YAML(typ="safe", pure=True).load(path)
    jsonschema.validate(spec | {"sweep": {"timeout": "12h"}}, schema)
    for mistake in ({"sweep": {"trails": 3}}, {"sweep": {"trials": 0}}, {"train": {"method": "qlora"}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(spec | mistake, schema)


def test_the_spec_reference_is_what_the_code_generates():
    assert (ROOT / "docs/spec.md").read_text() == reference.page(), "run: make docs"


def test_bash_completes_commands_and_study_names():
    sweeper.run(script_spec(sweep={"trials": 1}))
    ask = 'COMP_WORDS=(sweeper {}); COMP_CWORD={}; _sweeper_completion sweeper; echo "${{COMPREPLY[@]}}"; COMPREPLY=()'
    script = "; ".join(['eval "$(sweeper completion bash)"', ask.format("conf", 1), ask.format("best de", 2)])
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=variables, text=True).split() == ["confirm", "demo"]


def test_the_batch_script_quotes_values_and_holds_no_password():
    slurm = {"time": "90m", "account": "a b#c", "setup": "module load cuda", "sbatch_args": ["--comment=x y"]}
    spec = script_spec(name="my (demo)", resources={"slurm": slurm})
    script = cli("submit", spec, "--dry-run", "--storage", "postgresql://me:hush@db/x").stdout
    expected = ['#SBATCH --account="a b#c"', '#SBATCH --comment="x y"', "#SBATCH --time=90", "module load cuda"]
    assert set(expected) <= set(script.splitlines()) and "resume 'my (demo)' &" in script and "hush" not in script
    assert script.endswith((ROOT / "launch/sweep.sbatch").read_text().partition("driver=$!")[2])
    assert not Path("sweeps").exists()
    assert "line break" in cli("check", spec, "--set", 'resources.slurm.account="a\\nb"', code=2).stderr
