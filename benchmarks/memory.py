"""Compares `plan`'s estimate with the peak that `run --smoke` measures.

python benchmarks/memory.py ROWS.jsonl [MODEL ...]
"""

import argparse
import tempfile
from pathlib import Path

import sweeper

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
    options = parser.parse_args()
    for model in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            spec = {
                "output_dir": scratch,
                "model": {"name": model},
                "data": {
                    "train": str(options.data),
                    "test": None,
                    "max_length": 192,
                    "too_long": "truncate",
                    "max_train_examples": 8,
                    "max_eval_examples": 2,
                },
                "train": {"batch_size": 4},
                "sweep": {"evaluate_at": [1], "generation": {"samples": 0}},
                "wandb": {"mode": "disabled"},
            }
            estimate = sweeper.plan(spec)["extremes"][0]["estimated_bytes"]
            peak = sweeper.smoke(spec, quiet=True)["runs"][0]["peak_memory_bytes"]
            print(f"{model}: {estimate / 2**30:.2f} GiB, measured {peak / 2**30:.2f} GiB ({estimate / peak - 1:+.0%})")
