"""How DPO and ORPO do at each learning rate on a real small model. Their default rates are set from this.

python benchmarks/preference_rates.py PAIRS.jsonl --objective dpo --rates 2e-5 1e-4 5e-4 2e-3
"""

import argparse
import json
import tempfile
from pathlib import Path

import sweeper

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = 216  # the shortest ones, so that a trial takes minutes on two cores
HELD_OUT = 88 / PAIRS


def shortest_pairs(path):
    lines = path.read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in sorted(lines, key=len)[:PAIRS]]


def print_results(study):
    print(f"untuned: eval_loss {study.status()['baseline']['eval_loss']:.3f}")
    for trial in sorted(study.trials(), key=lambda trial: trial.params["learning_rate"]):
        scores = {"eval_loss": trial.eval_loss, **trial.metrics} if trial.state == "complete" else {}
        shown = ", ".join(f"{name} {score:.3f}" for name, score in scores.items())
        print(f"{trial.params['learning_rate']:g}: {shown or trial.state}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--objective", choices=["dpo", "orpo"], required=True)
    parser.add_argument("--method", choices=["lora", "full"], default="lora")
    parser.add_argument("--rates", type=float, nargs="+", required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        spec = {
            "output_dir": folder,
            "model": {"name": MODEL, "dtype": "fp32"},
            "data": {"train": shortest_pairs(options.pairs), "eval": HELD_OUT, "format": "chat"},
            "train": {"objective": options.objective, "method": options.method, "batch_size": 8},
            "search": {"learning_rate": options.rates},
            "sweep": {"sampler": "grid", "pruner": "none", "evaluate_at": [1.0], "generation": {"samples": 0}},
            "wandb": {"mode": "disabled"},
        }
        study = sweeper.run(spec)
        print_results(study)


if __name__ == "__main__":
    main()
