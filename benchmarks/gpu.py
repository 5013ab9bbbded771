"""QLoRA on one GPU: sweeper against a tuned TRL loop, and `plan`'s estimate against the measured peak.

    python benchmarks/gpu.py           a random model of Mistral-7B's shape; needs 20 GB in $TMPDIR, and no network
    python benchmarks/gpu.py --tiny    the same code on the CPU, to check that it runs; its figures mean nothing

Each contestant trains for two epochs on the same examples. The first is warm-up, and the steps of the second are timed.
TRL runs in several layouts, and its fastest counts.
"""

import argparse
import gc
import importlib.util
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import baseline
from gpu_workloads import (
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_R,
    MISTRAL_7B,
    TINY,
    Scale,
    Workload,
    build_model,
    matrix_rate,
    needed_flops,
)

import sweeper

TARGET_RATIO = 2.0
TARGET_PLAN_ERROR = 0.15


@dataclass(frozen=True)
class Layout:
    name: str
    cudnn: bool = False  # its attention builds a graph for each shape, so on an H100 TRL then pads to 128
    padding_free: bool = False
    accumulates: bool = False  # an example alone needs no mask, and so gets the fastest attention


GROUPED = Layout("grouped by length", cudnn=True)
PADDING_FREE = Layout("padding-free", padding_free=True)
TRL_LAYOUTS = {
    "short": [GROUPED, Layout("grouped by length, no cuDNN"), PADDING_FREE],
    "long": [GROUPED, Layout("one example at a time", accumulates=True), PADDING_FREE],
}


def prepare(scale: Scale, folder: Path) -> dict[str, Any]:
    import torch

    if scale.device == "cuda" and not (torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8):
        sys.exit("This needs an NVIDIA GPU with bf16 (Ampere or newer). To check that it runs without one: --tiny")
    rate = matrix_rate(scale)
    build_model(scale, folder / "model")
    return {"device": torch.cuda.get_device_name() if scale.device == "cuda" else "CPU", "matrix_flops": rate}


def run_sweeper(scale: Scale, folder: Path, workload: Workload) -> dict[str, Any]:
    examples = workload.examples(scale.shape)
    held_out = examples[-1:]  # a trial must be evaluated; that is not timed
    files = {split: folder / f"{workload.name}-{split}.json" for split in ("train", "eval")}
    for split, rows in (("train", examples), ("eval", held_out)):
        files[split].write_text(json.dumps([example.as_text() for example in rows]))
    spec = {
        "study": workload.name,
        "output_dir": str(folder / "sweeps"),
        "model": {"name": str(folder / "model"), "quantization": "nf4", "double_quant": True, "dtype": "bf16"},
        "data": {"train": str(files["train"]), "eval": str(files["eval"]), "max_length": workload.longest}
        | baseline.SAME_ROWS,
        "train": {"batch_size": workload.batch_size, "epochs": 2, "learning_rate": LEARNING_RATE}
        | {"lora_r": LORA_R, "lora_alpha": LORA_ALPHA, "target_modules": "all-linear"},
        "sweep": {"evaluate_at": [1], "generation": {"samples": 0}},
        "resources": {"devices": "gpu" if scale.device == "cuda" else "cpu"},
        "wandb": {"mode": "disabled"},
    }
    plan = sweeper.plan(spec)
    study = sweeper.run(spec, storage=f"sqlite:///{folder}/sweeper.db")
    (trial,) = study.trials()
    if (plan["longest"], trial.eval_tokens) != (workload.longest, len(held_out[0].completion)):
        sys.exit("sweeper did not make the tokens that TRL is given, so their speeds cannot be compared.")
    with study.store.read() as reader:
        steps = {point["examples_seen"]: point for point in reader.curve(trial.number) if "train_loss" in point}
    # A point's rate is that of all steps so far, and at an epoch's end their tokens are known.
    tokens = sum(example.length for example in examples)
    first, both = (epochs * tokens / steps[epochs * len(examples)]["tokens_per_second"] for epochs in (1, 2))
    planned = plan["extremes"][0]
    # The CUDA context is outside torch's count, whereas a CPU's peak is the whole process's.
    uncounted = planned["estimated_parts"]["runtime"] if scale.device == "cuda" else 0
    return {
        "layout": describe(f"micro-batch {trial.micro_batch_size}", trial.activation_checkpointing),
        "seconds": both - first,
        "peak_bytes": int(steps[2 * len(examples)]["peak_memory_bytes"]),  # the trial's own includes failed attempts
        "planned_layout": describe(f"micro-batch {planned['micro_batch_size']}", planned["activation_checkpointing"]),
        "planned_bytes": planned["estimated_bytes"] - uncounted,
    }


def run_trl(scale: Scale, folder: Path) -> dict[str, list[dict[str, Any]]]:
    import torch

    # Each layout needs a fresh model, and this one loads in a fraction of the time.
    baseline.load_base({"model": str(folder / "model"), "dtype": "bf16"}).save_pretrained(folder / "nf4")
    runs: dict[str, list[dict[str, Any]]] = {workload.name: [] for workload in scale.workloads}
    for workload in scale.workloads:
        for checkpointing in (False, True):
            for layout in TRL_LAYOUTS[workload.name]:
                try:
                    runs[workload.name].append(train_with_trl(scale, folder, workload, layout, checkpointing))
                    say(f"TRL, {workload.name}: {runs[workload.name][-1]}")
                except torch.OutOfMemoryError:
                    say(f"TRL, {workload.name}: out of memory with {describe(layout.name, checkpointing)}")
            if runs[workload.name]:
                break
        else:
            sys.exit(f"TRL cannot fit the {workload.name} examples on this GPU.")
    return runs


def train_with_trl(scale: Scale, folder: Path, workload: Workload, layout: Layout, checkpointing: bool) -> dict:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    on_gpu = scale.device == "cuda"
    seconds = []

    class Clock(TrainerCallback):
        """Times a step from its beginning until the device has finished it, as sweeper times its own."""

        def on_step_begin(self, *_, **__):
            self.began = time.monotonic()

        def on_step_end(self, *_, **__):
            torch.get_device_module(scale.device).synchronize()
            seconds.append(time.monotonic() - self.began)

    gc.collect()  # the last layout's model
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    torch.backends.cuda.enable_cudnn_sdp(layout.cudnn)
    flash = on_gpu and not layout.cudnn and importlib.util.find_spec("flash_attn")
    model = AutoModelForCausalLM.from_pretrained(
        folder / "nf4",
        dtype=torch.bfloat16,
        device_map="cuda:0" if on_gpu else "cpu",
        attn_implementation="flash_attention_2" if flash else "sdpa",
    )
    rows = [
        {"input_ids": example.prompt + example.completion, "labels": [-100] * len(example.prompt) + example.completion}
        for example in workload.examples(scale.shape)
    ]
    micro_batch_size = 1 if layout.accumulates else workload.batch_size
    # transformers renamed it in 5.23.
    switch = "activation_checkpointing" if hasattr(SFTConfig, "activation_checkpointing") else "gradient_checkpointing"
    arguments = SFTConfig(
        output_dir=str(folder / "trl"),
        use_cpu=not on_gpu,
        bf16=True,
        num_train_epochs=2,
        learning_rate=LEARNING_RATE,
        optim="adamw_torch_fused",
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=workload.batch_size // micro_batch_size,
        # The rows are sorted by length. On so few, `group_by_length` would pad far more than on a real data set.
        train_sampling_strategy="random" if layout.padding_free else "sequential",
        padding_free=layout.padding_free,
        pad_to_multiple_of="auto" if layout.cudnn else None,
        max_length=None,
        logging_strategy="no",
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{switch: checkpointing},
    )
    trainer = SFTTrainer(
        model,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(folder / "model"),
        peft_config=LoraConfig(r=LORA_R, lora_alpha=LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    assert len(seconds) == 2 * workload.steps
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "layout": describe(layout.name, checkpointing),
        "seconds": sum(seconds[workload.steps :]),
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else resident,
    }


def describe(layout: str, checkpointing: bool) -> str:
    return f"{layout}, activation checkpointing" if checkpointing else layout


def say(line: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {line}", file=sys.stderr, flush=True)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function in a new process, which prints to stderr and has ended on return.

    So this process never imports torch.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as process:
        return process.submit(function, *arguments).result()


def measure(scale: Scale, folder: Path) -> dict[str, Any]:
    began = time.monotonic()
    ours = {}
    say("Building the model")
    result = apart(prepare, scale, folder)
    say(str(result))
    for workload in scale.workloads:
        ours[workload.name] = apart(run_sweeper, scale, folder, workload)
        say(f"sweeper, {workload.name}: {ours[workload.name]}")
    theirs = apart(run_trl, scale, folder)
    return result | {
        "versions": {name: version(name) for name in ("torch", "transformers", "peft", "bitsandbytes", "trl")},
        "targets": {"ratio": TARGET_RATIO, "plan_error": TARGET_PLAN_ERROR},
        "workloads": [
            compare(scale, workload, ours[workload.name], theirs[workload.name], result["matrix_flops"])
            for workload in scale.workloads
        ],
        "total_seconds": time.monotonic() - began,
    }


def compare(scale: Scale, workload: Workload, ours: dict, theirs: list[dict], matrix_flops: float) -> dict[str, Any]:
    examples = workload.examples(scale.shape)
    targets = sum(len(example.completion) for example in examples)
    flops = needed_flops(scale.shape, examples)

    def rated(run: dict[str, Any]) -> dict[str, Any]:
        seconds = run["seconds"]
        return run | {"target_tokens_per_second": targets / seconds, "matrix_share": flops / seconds / matrix_flops}

    theirs = sorted(theirs, key=lambda run: run["seconds"])
    return vars(workload) | {
        "sweeper": rated(ours),
        "trl": [rated(run) for run in theirs],  # fastest first
        "ratio": theirs[0]["seconds"] / ours["seconds"],
        "plan_error": ours["planned_bytes"] / ours["peak_bytes"] - 1,
    }


def show(result: dict[str, Any]) -> None:
    print(f"{result['device']}: {result['matrix_flops'] / 1e12:.3g} TFLOP/s in a large bf16 product")
    print(", ".join(f"{name} {number}" for name, number in result["versions"].items()))
    for workload in result["workloads"]:
        ours = workload["sweeper"]
        ratio = workload["ratio"]
        error = workload["plan_error"]
        lengths = f"{workload['shortest']} to {workload['longest']} tokens"
        print(f"\n{workload['name']}: {lengths}, batch {workload['batch_size']}")
        print("           target tokens/s  of matrix rate  peak GiB")
        for name, run in [("sweeper", ours), *(("TRL", run) for run in workload["trl"])]:
            speed = f"{run['target_tokens_per_second']:>17,.0f}{run['matrix_share']:>16.1%}"
            print(f"  {name:<7}{speed}{run['peak_bytes'] / 2**30:>10.2f}  {run['layout']}")
        met = "met" if ratio >= TARGET_RATIO else "missed"
        print(f"  sweeper is {ratio:.2f}x the fastest TRL. Target {TARGET_RATIO:g}x: {met}")
        met = "met" if abs(error) <= TARGET_PLAN_ERROR else "missed"
        estimate = f"{ours['planned_bytes'] / 2**30:.2f} GiB for {ours['planned_layout']}"
        print(f"  plan estimates {estimate}: {error:+.1%}. Target within {TARGET_PLAN_ERROR:.0%}: {met}")
    print(f"\n{result['total_seconds']:.0f} s in all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder for the model and the trials' logs")
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error(f"--keep needs a new folder, and {options.keep} exists")
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        os.environ.update(CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID")  # as nvidia-smi numbers them
    os.environ.update(
        CUDA_VISIBLE_DEVICES="" if options.tiny else os.environ["CUDA_VISIBLE_DEVICES"].partition(",")[0],
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        HF_DATASETS_DISABLE_PROGRESS_BARS="1",
        TRANSFORMERS_VERBOSITY="error",
    )
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(TINY if options.tiny else MISTRAL_7B, (options.keep or Path(scratch)).absolute())
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


if __name__ == "__main__":
    main()
