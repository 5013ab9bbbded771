"""`run --smoke`, `doctor` and `init`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import sweeper
from sweeper.spec import load_spec
from tests.data.test_tokens import dump
from tests.support import tiny
from tests.support.commands import cli, cli_json, script_spec, write_spec


@pytest.mark.integration
def test_smoke_tries_the_extremes_for_a_few_steps_and_makes_no_study(models):
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(200))
    search = {"lora_r": [16, 2, 4], "batch_size": {"low": 2, "high": 9}}
    projection = cli_json("run", write_spec(tiny.spec_for(models("mistral"), rows, search=search)), "--smoke")
    assert [list(run["params"].values()) for run in projection["runs"]] == [[16, 9], [2, 2]]
    assert all("step 4/4" in Path(f"sweeps/tiny/smoke/trials/{n}/rank-0.log").read_text() for n in (0, 1))
    examples = dump(write_spec(tiny.spec_for(models("mistral"), rows)), "train")
    epoch = [sum(len(row["input_ids"]) for row in examples) / run["tokens_per_second"] for run in projection["runs"]]
    evaluating = [
        trial.eval_seconds for trial in sweeper.open_study("tiny/smoke", "sweeps/tiny/smoke/smoke.db").snapshot().trials
    ]
    assert projection["projected_seconds"] == pytest.approx(24 * (sum(epoch) + 4 * sum(evaluating)) / 2)
    assert projection["projected_disk_bytes"] > 3 * 4 * 32768  # three sets of rank-16 adapters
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
    findings = {row["check"]: row for row in json.loads(done.stdout)}
    assert [findings[name]["state"] for name in ("versions", "hub", "wandb", "store")] == [
        "ok",
        "warning",
        "warning",
        "problem",
    ]
    assert done.returncode == 1 and "no API key" in findings["wandb"]["detail"] and "hush" not in done.stdout


@pytest.mark.integration
def test_init_fits_a_spec_to_the_model_and_the_data(models):
    rows = [{"in": row["prompt"], "out": row["completion"]} for row in tiny.pairs(400)]
    arguments = ["init", "new", "--model", models("gpt2"), "--data", tiny.write_jsonl("my: rows.jsonl", rows)]
    assert "columns" in cli(*arguments, code=2).stderr
    cli(*arguments, "--columns", "prompt=in,completion=out")
    data = load_spec("new/sweep.yaml").data
    summary = cli_json("data", "new/sweep.yaml")
    assert (data.max_length, summary["train"]["examples"], summary["notes"]) == ("auto", 256, [])
