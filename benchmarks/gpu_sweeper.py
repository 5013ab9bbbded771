"""sweeper's side of gpu.py."""

import json
import sys
from pathlib import Path
from typing import Any

import baseline
from gpu_workloads import LORA_ALPHA, LORA_R, Workload

import sweeper


def spec_for(workload: Workload, device: str, folder: Path, study: str, resources: dict[str, Any]) -> dict[str, Any]:
    examples = workload.examples()
    files = {split: folder / f"{workload.name}-{split}.json" for split in ("train", "eval")}
    for split, rows in (("train", examples), ("eval", examples[-1:])):  # a trial must be evaluated
        files[split].write_text(json.dumps([example.as_text() for example in rows]))
    return {
        "study": study,
        "output_dir": str(folder / "sweeps"),
        "model": {"name": str(folder / f"{workload.name}-nf4"), "dtype": "bf16"},
        "data": {"train": str(files["train"]), "eval": str(files["eval"]), "max_length": workload.longest}
        | baseline.SAME_ROWS,
        "train": {"batch_size": workload.batch_size, "epochs": 2}
        | {"lora_r": LORA_R, "lora_alpha": LORA_ALPHA, "target_modules": "all-linear"},
        "search": {"learning_rate": workload.learning_rates},
        "sweep": {"trials": workload.trials, "sampler": "grid", "pruner": "none", "evaluate_at": [0.5, 1]}
        | {"generation": {"samples": 0}},
        "resources": {"devices": "gpu" if device == "cuda" else "cpu", **resources},
        "wandb": {"mode": "disabled"},
    }


def time_trial(workload: Workload, spec: dict[str, Any]) -> dict[str, Any]:
    """Returns the seconds of the second epoch's steps, and the peak of memory beside `plan`'s estimate."""
    (planned,) = sweeper.plan(spec)["extremes"]
    study = run(workload, spec)
    (trial,) = study.trials()
    examples = workload.examples()
    with study.store.read() as reader:
        steps = [point for point in reader.curve(trial.number) if "train_loss" in point]
    # A point's rate is that of all steps up to its report, and an evaluation at each epoch's end forces one there.
    rates = {point["examples_seen"]: point["tokens_per_second"] for point in steps}
    tokens = sum(example.length for example in examples)
    first, both = (epochs * tokens / rates[epochs * len(examples)] for epochs in (1, 2))
    # The CUDA context is outside torch's count, whereas a CPU's peak is the whole process's.
    uncounted = planned["estimated_parts"]["runtime"] if planned["device"] == "gpu" else 0
    return {
        "seconds": both - first,
        "layout": layout_of(study),
        "peak_bytes": int(steps[-1]["peak_memory_bytes"]),  # the trial's own includes failed attempts
        "planned_bytes": planned["estimated_bytes"] - uncounted,
    }


def time_sweep(workload: Workload, spec: dict[str, Any]) -> dict[str, Any]:
    """Returns the seconds from the first model being loaded to the last trial's end."""
    study = run(workload, spec)
    spans = [span for trial in study.snapshot().trials for span in trial.spans]
    seconds = max(span.end for span in spans) - min(span.ready for span in spans if span.ready)
    sharing = 1 + max(span.most_neighbours for span in spans)
    return {"seconds": seconds, "layout": f"{sharing} at once, {layout_of(study)}"}


def run(workload: Workload, spec: dict[str, Any]) -> sweeper.Study:
    study = sweeper.run(spec, storage=f"sqlite:///{spec['output_dir']}/sweeper.db")
    trials = study.trials()
    if [trial.state for trial in trials] != ["complete"] * workload.trials:
        sys.exit(f"Not all of sweeper's trials completed. Run again with --keep, and read the logs of {study.name}.")
    if trials[0].eval_tokens != len(workload.examples()[-1].completion):
        sys.exit("sweeper did not make the tokens that TRL is given, so their speeds cannot be compared.")
    return study


def layout_of(study: sweeper.Study) -> str:
    """Says how the last trial really ran, which need not be as it was asked to."""
    trial = study.snapshot().trials[-1]
    features = {
        "packed": trial.started.packing,
        "dequantised once": trial.started.unpacked,
        "activation checkpointing": trial.activation_checkpointing,
        "compiled": trial.compiled,
    }
    return ", ".join([f"micro-batch {trial.micro_batch_size}", *(name for name, is_on in features.items() if is_on)])
