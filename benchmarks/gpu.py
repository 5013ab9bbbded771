"""sweeper on one GPU, beside a tuned TRL loop and transformers' batching, on random models of real shapes.

    python benchmarks/gpu.py           needs 25 GB in $TMPDIR, and no network. TRL uses liger-kernel if it is installed
    python benchmarks/gpu.py --tiny    the same code on the CPU, to check that it runs; its figures mean nothing

trial      A 7B model in nf4 trains for two epochs, and the second is timed.
sweep      Eight trials of a 0.5B model in nf4, from the first step of the first to the end of the last.
answers    Greedy answers of the 0.5B model in bf16. Many tokens count as stops, so that the lengths are uneven.
"""

import argparse
import functools
import json
import multiprocessing
import operator
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import baseline
import gpu_sweeper
import gpu_trl
from gpu_workloads import FULL, SPECIAL_TOKENS, TINY, Scale, Workload, build_model, matrix_rate, needed_flops

Runs = list[dict[str, Any]]  # each has `seconds` and a `layout`


def prepare(scale: Scale, folder: Path, workloads: list[Workload]) -> dict[str, Any]:
    import torch

    if scale.device == "cuda" and not (torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8):
        sys.exit("This needs an NVIDIA GPU with bf16 (Ampere or newer). To check that it runs without one: --tiny")
    rate = matrix_rate(scale)
    for workload in workloads:
        whole = folder / workload.name
        quantized = folder / f"{workload.name}-nf4"  # it loads in a fraction of the time
        build_model(workload.shape, scale.device, whole)
        baseline.load_base({"model": str(whole), "dtype": "bf16"}).save_pretrained(quantized)
        for file in whole.glob("tokenizer*"):
            shutil.copy(file, quantized)
    return {"device": torch.cuda.get_device_name() if scale.device == "cuda" else "CPU", "matrix_flops": rate}


def time_trial(scale: Scale, folder: Path) -> tuple[Runs, Runs]:
    ladder = [
        {"compile": False, "max_memory": scale.little_memory, "packing": False},
        {"compile": False},
        {"compile": True},
    ]
    ours = [
        gpu_sweeper.time_trial(scale.trial, gpu_sweeper.spec_for(scale.trial, scale.device, folder, f"trial-{n}", rung))
        for n, rung in enumerate(ladder)
    ]
    return ours, apart(gpu_trl.time_trial, scale.trial, scale.device, folder)


def time_sweep(scale: Scale, folder: Path) -> tuple[Runs, Runs]:
    ladder = [{"trials_per_device": 1, "compile": False}, {"trials_per_device": 4, "compile": False}]
    ours = [
        gpu_sweeper.time_sweep(scale.sweep, gpu_sweeper.spec_for(scale.sweep, scale.device, folder, f"sweep-{n}", rung))
        for n, rung in enumerate(ladder)
    ]
    return ours, apart(gpu_trl.time_sweep, scale.sweep, scale.device, folder)


def time_answers(scale: Scale, folder: Path) -> tuple[Runs, Runs]:
    import answering
    import torch
    import transformers

    workload = replace(scale.sweep, batch_size=scale.prompts, steps=1)
    prompts = [example.prompt for example in workload.examples()]
    stops = list(range(len(SPECIAL_TOKENS), workload.shape.vocab_size, scale.most_new_tokens // 4))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / workload.name, dtype=torch.bfloat16, device_map=scale.device
    )
    task = (model, prompts, stops, scale.most_new_tokens)
    ways = {"sweeper": functools.partial(answering.by_sweeper, *task, spare_bytes=16 * 2**30)}
    for size in (scale.prompts // 2, scale.prompts):
        ways[f"generate, batch size {size}"] = functools.partial(answering.by_fixed_batches, *task, size)
    ways["generate_batch"] = functools.partial(answering.by_continuous_batching, *task)
    answering.by_fixed_batches(model, prompts[:4], stops, most=2, size=4)  # warms up
    runs = []
    first_answers = None
    for name, way in ways.items():
        began = time.monotonic()
        try:
            answers = way()
        except Exception:
            if first_answers is None:
                raise
            say(f"{name} cannot run:\n{traceback.format_exc(limit=-1)}")
            continue
        seconds = time.monotonic() - began
        first_answers = first_answers or answers
        same = sum(map(operator.eq, answers, first_answers))  # a random model's logits are close, and bf16 parts them
        runs.append({"seconds": seconds, "layout": f"{name}: {sum(map(len, answers)):,} tokens, {same} as sweeper's"})
    return runs[:1], runs[1:]


@dataclass(frozen=True)
class Part:
    run: Callable[[Scale, Path], tuple[Runs, Runs]]  # returns sweeper's, and its peer's
    peer: str
    workload: str  # a field of `Scale`
    timed_epochs: int | None  # of each trial
    target_ratio: float
    target_share: float | None  # of the matrix rate


PARTS = {
    "trial": Part(time_trial, "TRL", "trial", timed_epochs=1, target_ratio=1.7, target_share=0.7),
    "sweep": Part(time_sweep, "TRL", "sweep", timed_epochs=2, target_ratio=4, target_share=0.4),
    "answers": Part(time_answers, "transformers", "sweep", timed_epochs=None, target_ratio=4, target_share=None),
}


def say(line: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {line}", file=sys.stderr, flush=True)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function in a new process, which prints to stderr and has ended on return.

    So this process never imports torch.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as process:
        return process.submit(function, *arguments).result()


def measure(scale: Scale, folder: Path, names: list[str]) -> dict[str, Any]:
    began = time.monotonic()
    say("Building the models")
    workloads = {name: getattr(scale, PARTS[name].workload) for name in names}
    result = apart(prepare, scale, folder, list(set(workloads.values())))
    result["versions"] = {name: version(name) for name in ("torch", "transformers", "peft", "bitsandbytes", "trl")}
    result["parts"] = {}
    for name, workload in workloads.items():
        part = PARTS[name]
        ours, theirs = apart(part.run, scale, folder)
        say(f"{name}: {ours} against {theirs}")
        if part.timed_epochs:
            flops = needed_flops(workload) * workload.trials * part.timed_epochs
            for run in ours + theirs:
                run["matrix_share"] = flops / run["seconds"] / result["matrix_flops"]
        ratio = min(run["seconds"] for run in theirs) / min(run["seconds"] for run in ours)
        result["parts"][name] = {"sweeper": ours, "peer": theirs, "ratio": ratio}
    return result | {"total_seconds": time.monotonic() - began}


def show(result: dict[str, Any]) -> None:
    print(f"{result['device']}: {result['matrix_flops'] / 1e12:.3g} TFLOP/s in a large bf16 product")
    print(", ".join(f"{name} {number}" for name, number in result["versions"].items()))
    for name, measured in result["parts"].items():
        part = PARTS[name]
        print(f"\n{name:<14}  seconds  of matrix rate  peak GiB  planned")
        for run in measured["sweeper"]:
            print(row("sweeper", run))
        for run in measured["peer"]:
            print(row(part.peer, run))
        if result["device"] != "CPU":
            show_targets(part, measured)
    print(f"\n{result['total_seconds']:.0f} s in all")


def show_targets(part: Part, measured: dict[str, Any]) -> None:
    ratio = measured["ratio"]
    print(f"  {ratio:.2f}x the fastest {part.peer}. Target {part.target_ratio:g}x: {verdict(ratio, part.target_ratio)}")
    if part.target_share:
        share = max(run["matrix_share"] for run in measured["sweeper"])
        print(f"  {share:.0%} of the matrix rate. Target {part.target_share:.0%}: {verdict(share, part.target_share)}")


def row(name: str, run: dict[str, Any]) -> str:
    share = f"{run['matrix_share']:.1%}" if "matrix_share" in run else ""
    peak, planned = (f"{run[key] / 2**30:.2f}" if key in run else "" for key in ("peak_bytes", "planned_bytes"))
    return f"  {name:<12}{run['seconds']:>9.2f}{share:>16}{peak:>10}{planned:>9}  {run['layout']}"


def verdict(measured: float, target: float) -> str:
    return "met" if measured >= target else "missed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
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
        result = measure(TINY if options.tiny else FULL, (options.keep or Path(scratch)).absolute(), options.parts)
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


if __name__ == "__main__":
    main()
