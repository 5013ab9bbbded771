"""Times whole commands: sweeper against the two baselines of baseline.py, on the E2E data.

    python benchmarks/speed.py trials TRAIN.csv EVAL.csv    three trials on 128 rows, nothing pruned
    python benchmarks/speed.py sweep TRAIN.csv EVAL.csv     24 trials on 256 rows

Each winner is then reloaded and scored in the same way, one example at a time.
"""

import argparse
import csv
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import baseline

from sweeper.launchers import devices, local
from sweeper.spec.settings import Resources

RATES = [3e-4, 7e-4, 1.6e-3]
JOBS = {
    "trials": {
        "rows": 128,
        "trials": 3,
        "evaluate_at": [1.0],
        "search": {"learning_rate": RATES, "lora_r": [16], "batch_size": [8]},
        "start_from": [{"learning_rate": rate} for rate in RATES],
    },
    "sweep": {
        "rows": 256,
        "trials": 24,
        "evaluate_at": [0.125, 0.25, 0.5, 1.0],
        "search": {
            "learning_rate": {"low": 5e-5, "high": 4e-3, "log": True},
            "lora_r": [4, 16, 64],
            "batch_size": [4, 8, 16],
        },
        "start_from": [],
    },
}


def sample(path: Path, count: int) -> list[dict]:
    with path.open(encoding="utf-8") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), count)
    return [{"prompt": row["mr"] + "\n", "completion": row["ref"]} for row in rows]


def run(kind: str, job: dict, folder: Path) -> tuple[float, dict]:
    folder.mkdir(parents=True)
    (folder / "job.json").write_text(json.dumps(job))
    command = [sys.executable, baseline.__file__, kind, "job.json"]
    if kind == "sweeper":
        for name in ("train", "eval"):
            (folder / f"{name}.json").write_text(json.dumps(job[name]))
        sweep = {name: job[name] for name in ("trials", "evaluate_at", "start_from")}
        spec = {
            "model": {"name": job["model"], "dtype": job["dtype"]},
            "data": {"train": "train.json", "eval": "eval.json"} | baseline.SAME_ROWS,
            "search": job["search"],
            "sweep": sweep | {"generation": {"samples": 0}},  # the baselines generate nothing
            "resources": {"devices": "cpu" if job["on_cpu"] else [0]},
            "wandb": {"mode": "disabled"},  # as in the baselines
        }
        (folder / "speed.yaml").write_text(json.dumps(spec))
        command = [sys.executable, "-m", "sweeper", "run", "speed.yaml", "--json"]
    with (folder / "output").open("w") as output, (folder / "log").open("w") as log:
        seconds = clock(subprocess.Popen(command, cwd=folder, stdout=output, stderr=log))
    if kind == "sweeper":
        return seconds, json.loads((folder / "output").read_text())["best"]
    return seconds, json.loads((folder / "result.json").read_text())


def clock(process: subprocess.Popen) -> float:
    """Waits for the process, and returns its wall time.

    A baseline takes hours on a CPU, so it may be suspended (Ctrl-Z), and that time is left out.
    """
    continued = []
    signal.signal(signal.SIGCONT, lambda *_: continued.append(True))
    seconds = 0.0
    last = time.monotonic()
    while process.poll() is None:
        time.sleep(0.1)
        now = time.monotonic()
        if not continued:
            seconds += now - last
        last = now
        continued.clear()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return seconds


def encode(job: dict, split: str) -> list[tuple[list[int], list[int]]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    return [
        (tokenizer(row["prompt"]).input_ids, [*tokenizer(row["completion"]).input_ids, tokenizer.eos_token_id])
        for row in job[split]
    ]


def score(job: dict, weights: str) -> float:
    import torch
    from peft import PeftModel

    model = PeftModel.from_pretrained(baseline.load_base(job), weights).eval()
    examples = encode(job, "eval")
    total = 0.0
    for prompt, answer in examples:
        ids = torch.tensor([prompt + answer], device=model.device)
        labels = torch.tensor([[-100] * len(prompt) + answer], device=model.device)
        with torch.no_grad():
            total += float(model(input_ids=ids, labels=labels).loss) * len(answer)
    return total / sum(len(answer) for _, answer in examples)


def floor_seconds(job: dict) -> float:
    """Returns the time of the frozen layers' matrix products for the trials' real tokens, at the device's best rate."""
    import torch

    model = baseline.load_base(job)
    head = model.get_output_embeddings()
    sizes = [module.in_features * module.out_features for module in model.modules() if hasattr(module, "in_features")]
    outer = head.weight.numel()
    inner = sum(sizes) - outer
    work = sum(
        passes * 2 * (inner * (len(prompt) + len(answer)) + outer * len(answer))
        for split, passes in (("train", 2), ("eval", 1))
        for prompt, answer in encode(job, split)
    )
    square = torch.ones(2048, 2048, dtype=head.weight.dtype, device=model.device)
    times = []
    for _ in range(10):
        began = time.monotonic()
        float((square @ square)[0, 0])
        times.append(time.monotonic() - began)
    return job["trials"] * work / (2 * 2048**3 / min(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("train", type=Path)
    parser.add_argument("eval", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, help="training rows, if not the job's own")
    parser.add_argument("--eval-rows", type=int, default=48)
    parser.add_argument("--only", nargs="+", default=["sweeper", "tuned", "plain"])
    parser.add_argument("--keep", type=Path, help="a new folder for the runs' files")
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    slots = local.find_slots(Resources())[0]
    job = JOBS[options.job]
    job |= {"model": options.model, "dtype": "bf16" if devices.has_bf16(slots) else "fp32", "on_cpu": not slots[0].gpus}
    job |= {
        "train": sample(options.train, options.rows or job["rows"]),
        "eval": sample(options.eval, options.eval_rows),
    }
    floor = floor_seconds(job)  # also downloads the model, before any clock runs
    print(f"{job['dtype']} on {slots[0].label}; with nothing pruned, the matrix products alone need {floor:.0f} s")
    with tempfile.TemporaryDirectory() as scratch:
        first = None
        for kind in options.only:
            seconds, best = run(kind, job, (options.keep or Path(scratch)).absolute() / kind)
            first = first or seconds
            loss = score(job, best["weights"])
            print(
                f"{kind:<8} {seconds:6.0f} s  {seconds / first:5.2f}x  winner {loss:.4f}  {best['params']}", flush=True
            )


if __name__ == "__main__":
    main()
