"""Times three GRPO trials, and their memory: sweeper, against TRL's GRPOTrainer with a process for each.

    python benchmarks/grpo.py
    python benchmarks/grpo.py --rows gsm8k_test.jsonl --max-new-tokens 128

Both train LoRA on the same model and prompts, for the same two reward functions, and answer the eval prompts greedily
at the end. All else is each one's default. The rows have a `question` and an `answer`, and by default are the
tutorial's.
"""

import argparse
import contextlib
import json
import os
import random
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import baseline
import psutil
from huggingface_hub import snapshot_download

from sweeper.launchers import devices, local
from sweeper.spec.settings import Resources

TUTORIAL_ROWS = Path(__file__).parents[1] / "sweeper/quickstart/grpo/sums.jsonl"
POINTS = [{"learning_rate": rate, "temperature": heat} for rate, heat in ((1e-4, 1.0), (3e-4, 1.0), (3e-4, 0.8))]
PROMPTS_IN_A_STEP = 4
GROUP_SIZE = 8
# `varied` differs between nearly any two answers, so sweeper can skip no group's backward pass.
REWARDS = """
import re

def solved(completions, answer, **kwargs):
    def last_number(text):
        return re.findall(r"-?[0-9]+", text.replace(",", ""))[-1:]

    return [float(last_number(said[0]["content"]) == last_number(right)) for said, right in zip(completions, answer)]

def varied(completion_ids, **kwargs):
    return [len(set(ids)) / len(ids) for ids in completion_ids]
"""


def trl_trial(job: dict, params: dict) -> None:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    if job["quantization"] == "nf4":
        model = baseline.load_base(job)
    else:
        dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}[job["dtype"]]
        model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    functions = runpy.run_path("rewards.py")
    rewards = [functions["solved"], functions["varied"]]
    config = GRPOConfig(
        "trial",
        use_cpu=job["on_cpu"],
        bf16=job["dtype"] == "bf16",
        report_to="none",
        save_strategy="no",
        num_train_epochs=1,
        lr_scheduler_type="constant",
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=PROMPTS_IN_A_STEP,
        max_completion_length=job["max_new_tokens"],
        **params,
    )
    adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = GRPOTrainer(model, rewards, config, Dataset.from_list(job["train"]), peft_config=adapters)
    trainer.train()
    trainer.save_model()

    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    prompts = [row["prompt"] for row in job["eval"]]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    model = trainer.model.eval()
    output = model.generate(
        **inputs.to(model.device), do_sample=False, use_cache=True, max_new_tokens=job["max_new_tokens"]
    )
    texts = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    scores = functions["solved"]([[{"content": text}] for text in texts], [row["answer"] for row in job["eval"]])
    print(sum(scores) / len(scores))


def resident_bytes(process: psutil.Process) -> int:
    """Adds up a process tree. Pages that several processes share count once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def measured(folder: str, *arguments: str) -> tuple[float, int, str]:
    """Returns a command's seconds, the peak of its memory on the host, and its output."""
    began = time.monotonic()
    peak = 0
    with Path(folder, "output").open("w") as output, Path(folder, "log").open("w") as log:
        process = psutil.Popen([sys.executable, *arguments], cwd=folder, stdout=output, stderr=log)
        while process.poll() is None:
            peak = max(peak, resident_bytes(process))
            time.sleep(0.25)
    if process.returncode:
        raise subprocess.SubprocessError(Path(folder, "log").read_text()[-2000:])
    return time.monotonic() - began, peak, Path(folder, "output").read_text()


def job_of(options: argparse.Namespace) -> dict:
    rows = list(map(json.loads, options.rows.read_text(encoding="utf-8").splitlines()))
    count = options.steps * PROMPTS_IN_A_STEP
    rows = random.Random(0).sample(rows, count + options.eval_rows)
    rows = [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]
    slots = local.find_slots(Resources())[0]
    return {
        "model": options.model,
        "quantization": options.quantization,
        "dtype": "bf16" if devices.has_bf16(slots) else "fp32",
        "on_cpu": not slots[0].gpus,
        "max_new_tokens": options.max_new_tokens,
        "train": rows[:count],
        "eval": rows[count:],
    }


def spec_of(job: dict) -> dict:
    return {
        "model": {"name": job["model"], "dtype": job["dtype"], "quantization": job["quantization"]},
        "data": {"train": "train.json", "eval": "eval.json"},
        "metrics": {name: {"reward": f"rewards.py:{name}"} for name in ("solved", "varied")},
        "train": {
            "objective": "grpo",
            "rewards": ["solved", "varied"],
            "batch_size": PROMPTS_IN_A_STEP,
            "group_size": GROUP_SIZE,
            "lr_scheduler": "constant",
        },
        "search": {name: sorted({point[name] for point in POINTS}) for name in POINTS[0]},
        "sweep": {
            "trials": len(POINTS),
            "start_from": POINTS,
            "evaluate_at": [1],
            "generation": {"max_new_tokens": job["max_new_tokens"]},
        },
        "resources": {"devices": "cpu" if job["on_cpu"] else [0]},
        "wandb": {"mode": "disabled"},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=Path, default=TUTORIAL_ROWS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=["nf4", "none"], default="nf4")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--eval-rows", type=int, default=8)
    parser.add_argument("--only", nargs="+", default=["sweeper", "trl"])
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
    job = job_of(options)
    snapshot_download(job["model"], allow_patterns=["*.json", "*.txt", "*.safetensors"])  # before any clock runs
    with tempfile.TemporaryDirectory() as folder:
        files = {"job.json": job, "grpo.yaml": spec_of(job), "train.json": job["train"], "eval.json": job["eval"]}
        for name, content in files.items():
            Path(folder, name).write_text(json.dumps(content))
        Path(folder, "rewards.py").write_text(REWARDS)
        for kind in options.only:
            if kind == "sweeper":
                runs = [measured(folder, "-m", "sweeper", "run", "grpo.yaml")]
                trials = json.loads(measured(folder, "-m", "sweeper", "trials", "grpo", "--json")[2])
                solved = [trial["metrics"]["solved"] for trial in trials]
            else:
                runs = [measured(folder, __file__, "trial", json.dumps(point)) for point in POINTS]
                solved = [float(output.split()[-1]) for _, _, output in runs]
            seconds = sum(run_seconds for run_seconds, _, _ in runs)
            peak = max(run_peak for _, run_peak, _ in runs) / 2**20
            print(f"{kind:<8} {seconds:6.0f} s and {peak:,.0f} MiB in {job['dtype']}; solved {solved}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["trial"]:
        trl_trial(json.loads(Path("job.json").read_text()), json.loads(sys.argv[2]))
    else:
        main()
