"""The tuned TRL loop that gpu.py compares sweeper with: no activation checkpointing, and its fastest layout."""

import gc
import importlib.util
import resource
import sys
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpu_workloads import LORA_ALPHA, LORA_R, Workload


@dataclass(frozen=True)
class Layout:
    cudnn: bool = False  # its attention builds a graph for each shape, so on an H100 TRL then pads to 128
    padding_free: bool = False
    liger: bool = False
    checkpointing: bool = False

    def __str__(self) -> str:
        parts = ["padding-free" if self.padding_free else "grouped by length"]
        names = {"cuDNN": self.cudnn, "Liger": self.liger, "activation checkpointing": self.checkpointing}
        return ", ".join(parts + [name for name, is_on in names.items() if is_on])


def time_trial(workload: Workload, device: str, folder: Path) -> list[dict[str, Any]]:
    """Returns the seconds of the second epoch's steps in each layout that runs. Liger's kernels go on the fastest."""
    runs: dict[Layout, dict[str, Any]] = {}
    for checkpointing in (False, True):
        for layout in (Layout(), Layout(cudnn=True), Layout(padding_free=True)):
            runs |= _try(workload, device, folder, replace(layout, checkpointing=checkpointing))
        if runs:
            break
    else:
        sys.exit("TRL cannot run this workload on this GPU.")
    if _has_liger(device):  # last, since it patches transformers for good
        fastest = min(runs, key=lambda layout: runs[layout]["seconds"])
        runs |= _try(workload, device, folder, replace(fastest, liger=True))
    return list(runs.values())


def time_sweep(workload: Workload, device: str, folder: Path) -> list[dict[str, Any]]:
    """Returns the seconds from the first trial's first step to the last one's end, all in one process."""
    layout = Layout(liger=_has_liger(device))
    if not _try(replace(workload, steps=2), device, folder, layout):  # which also warms its kernels up
        layout = Layout()
    clocks = [_train(workload, device, folder, layout, rate) for rate in workload.learning_rates]
    return [{"seconds": time.monotonic() - clocks[0].first_began, "layout": str(layout)}]


def _has_liger(device: str) -> bool:
    return device == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def _try(workload: Workload, device: str, folder: Path, layout: Layout) -> dict[Layout, dict[str, Any]]:
    """Returns that layout's run, or nothing if it fails."""
    import torch

    try:
        clock = _train(workload, device, folder, layout, workload.learning_rates[0])
    except Exception:
        print(f"TRL cannot run {layout}:\n{traceback.format_exc(limit=-1)}", file=sys.stderr)
        return {}
    if device == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {layout: {"seconds": clock.last_epoch_seconds, "layout": str(layout), "peak_bytes": peak_bytes}}


def _train(workload: Workload, device: str, folder: Path, layout: Layout, learning_rate: float) -> Any:
    """Trains one trial, and returns its clock."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Clock(TrainerCallback):
        """Waits for the device only at an epoch's end."""

        first_began = None

        def on_epoch_begin(self, *_, **__):
            self.began = time.monotonic()
            self.first_began = self.first_began or self.began

        def on_epoch_end(self, *_, **__):
            torch.get_device_module(device).synchronize()
            self.last_epoch_seconds = time.monotonic() - self.began

    on_gpu = device == "cuda"
    gc.collect()  # the last trial's model
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    torch.backends.cuda.enable_cudnn_sdp(layout.cudnn)
    flash = on_gpu and not layout.cudnn and importlib.util.find_spec("flash_attn")
    path = folder / f"{workload.name}-nf4"
    model = AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.bfloat16, device_map=device, attn_implementation="flash_attention_2" if flash else "sdpa"
    )
    rows = [
        {"input_ids": example.prompt + example.completion, "labels": [-100] * len(example.prompt) + example.completion}
        for example in workload.examples()
    ]
    # transformers renamed it in 5.23.
    switch = "activation_checkpointing" if hasattr(SFTConfig, "activation_checkpointing") else "gradient_checkpointing"
    arguments = SFTConfig(
        output_dir=str(folder / "trl"),
        use_cpu=not on_gpu,
        bf16=True,
        num_train_epochs=2,
        learning_rate=learning_rate,
        optim="adamw_torch_fused",
        per_device_train_batch_size=workload.batch_size,
        # The rows are sorted by length. On so few, `group_by_length` would pad far more than on a real data set.
        train_sampling_strategy="random" if layout.padding_free else "sequential",
        padding_free=layout.padding_free,
        pad_to_multiple_of="auto" if layout.cudnn else None,
        use_liger_kernel=layout.liger,
        max_length=None,
        logging_strategy="no",
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{switch: layout.checkpointing},
    )
    clock = Clock()
    trainer = SFTTrainer(
        model,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(path),
        peft_config=LoraConfig(r=LORA_R, lora_alpha=LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[clock],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    assert trainer.state.global_step == 2 * workload.steps
    return clock
