"""Times three DPO trials: sweeper, against TRL's DPOTrainer on its defaults with a process for each.

    python benchmarks/dpo.py gsm8k_pairs.jsonl

Both train LoRA on the same 4-bit model, on the same pairs, and evaluate once at the end.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import baseline
from speed import clock

from sweeper.launchers import devices, local
from sweeper.spec.settings import Resources

POINTS = [{"learning_rate": rate, "beta": beta} for rate, beta in ((5e-5, 0.1), (2e-4, 0.1), (2e-4, 0.3))]


def trl_trial(job: dict, params: dict) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    same = {"num_train_epochs": 1, "lr_scheduler_type": "cosine", "warmup_steps": 0.05, "bf16": job["dtype"] == "bf16"}
    trainer = DPOTrainer(
        baseline.load_base(job),
        args=DPOConfig("trial", use_cpu=job["on_cpu"], report_to="none", save_strategy="no", **same, **params),
        train_dataset=Dataset.from_list(job["train"]),
        eval_dataset=Dataset.from_list(job["eval"]),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()
    print(trainer.evaluate()["eval_rewards/margins"] / params["beta"])


def timed(folder: str, *arguments: str) -> tuple[float, str]:
    with Path(folder, "output").open("w") as output, Path(folder, "log").open("w") as log:
        seconds = clock(subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=output, stderr=log))
    return seconds, Path(folder, "output").read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--eval-rows", type=int, default=16)
    parser.add_argument("--only", nargs="+", default=["sweeper", "trl"])
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
    rows = list(map(json.loads, options.pairs.read_text(encoding="utf-8").splitlines()))
    rows = random.Random(0).sample(rows, options.rows + options.eval_rows)
    slots = local.find_slots(Resources())[0]
    job = {"model": options.model, "dtype": "bf16" if devices.has_bf16(slots) else "fp32", "on_cpu": not slots[0].gpus}
    job |= {"train": rows[: options.rows], "eval": rows[options.rows :]}
    spec = {
        "model": {"name": job["model"], "dtype": job["dtype"]},
        "data": {"train": "train.json", "eval": "eval.json"} | baseline.SAME_ROWS,
        "train": {"objective": "dpo", "batch_size": 8},
        "search": {name: sorted({point[name] for point in POINTS}) for name in POINTS[0]},
        "sweep": {"trials": 3, "start_from": POINTS, "evaluate_at": [1], "generation": {"samples": 0}},
        "resources": {"devices": "cpu" if job["on_cpu"] else [0]},
        "wandb": {"mode": "disabled"},
    }
    baseline.load_base(job)  # downloads it, before any clock runs
    with tempfile.TemporaryDirectory() as folder:
        files = {"job.json": job, "dpo.yaml": spec, "train.json": job["train"], "eval.json": job["eval"]}
        for name, content in files.items():
            Path(folder, name).write_text(json.dumps(content))
        for kind in options.only:
            if kind == "sweeper":
                seconds = timed(folder, "-m", "sweeper", "run", "dpo.yaml")[0]
                trials = json.loads(timed(folder, "-m", "sweeper", "trials", "dpo", "--json")[1])
                margins = [trial["metrics"]["preference_margin"] for trial in trials]
            else:
                runs = [timed(folder, __file__, "trial", json.dumps(point)) for point in POINTS]
                seconds = sum(run_seconds for run_seconds, _ in runs)
                margins = [float(output.split()[-1]) for _, output in runs]
            rounded = [round(margin, 2) for margin in margins]
            print(f"{kind:<8} {seconds:6.0f} s in {job['dtype']}; margins {rounded}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["trial"]:
        trl_trial(json.loads(Path("job.json").read_text()), json.loads(sys.argv[2]))
    else:
        main()
