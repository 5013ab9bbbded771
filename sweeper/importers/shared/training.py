"""Carries over the hyperparameters, as far as the tools agree: all build on transformers' `TrainingArguments`."""

import math
from typing import get_args

from sweeper.importers.config import Config, NonNegative, Share
from sweeper.importers.draft import Draft
from sweeper.spec.settings import Train
from sweeper.spec.values import Count, Positive, Whole


def carry_trainer_arguments(draft: Draft, config: Config, default_learning_rate: float) -> None:
    """Carries over `TrainingArguments`, with its defaults. The warm-up is left to `carry_warmup`."""
    draft.set("train.learning_rate", config.get("learning_rate", Positive, default_learning_rate))
    set_batch_size(
        draft,
        per_device=config.get("per_device_train_batch_size", Count, 8),
        accumulation=config.get("gradient_accumulation_steps", Count, 1),
    )
    carry_duration(draft, config, epochs_key="num_train_epochs", default_epochs=3.0)
    carry_optimizer(draft, config, optimizer_key="optim", schedule_key="lr_scheduler_type", default_schedule="linear")


def set_batch_size(draft: Draft, per_device: int, accumulation: int, gpus_per_replica: int = 1) -> None:
    """Sets the examples in one optimiser step. The GPUs of one replica work on the same examples."""
    replicas = max(1, draft.gpus // gpus_per_replica)
    if gpus_per_replica > 1:
        devices = f"{replicas} x {gpus_per_replica} GPUs that share their examples"
    elif replicas > 1:
        devices = f"{replicas} GPUs"
    else:
        devices = "1 GPU"
    product = f"{per_device} per device x {accumulation} accumulated x {devices}"
    draft.set("train.batch_size", per_device * accumulation * replicas, product)


def carry_duration(draft: Draft, config: Config, epochs_key: str, default_epochs: float) -> None:
    """Sets `max_steps` if the config has a positive one, and otherwise the epochs."""
    steps = config.get("max_steps", Whole, 0)
    if steps > 0:
        config.skip(epochs_key)
        draft.set("train.max_steps", steps)
    else:
        draft.set("train.epochs", config.get(epochs_key, Positive, default_epochs))


def carry_optimizer(draft: Draft, config: Config, optimizer_key: str, schedule_key: str, default_schedule: str) -> None:
    """Sets the optimiser, its schedule, the weight decay, the clipping and NEFTune's noise."""
    optimizer = config.text(optimizer_key, "adamw_torch_fused").replace("adamw_bnb_8bit", "adamw_8bit")
    if optimizer not in _choices_of("optimizer"):
        draft.lose(config, optimizer_key, f"sweeper has no {optimizer}, and uses AdamW.")
        optimizer = "adamw_torch_fused"
    draft.set("train.optimizer", optimizer)

    schedule = config.text(schedule_key, default_schedule)
    if schedule not in _choices_of("lr_scheduler"):
        nearest = "linear" if schedule == "polynomial" else "cosine"
        draft.lose(config, schedule_key, f"sweeper has no {schedule}, and uses {nearest}.")
        schedule = nearest
    draft.set("train.lr_scheduler", schedule)

    draft.set("train.weight_decay", config.get("weight_decay", NonNegative, 0.0))
    draft.set("train.max_grad_norm", config.get("max_grad_norm", NonNegative, 1.0))
    noise = config.get(config.first_written("neftune_noise_alpha", "noisy_embedding_alpha"), NonNegative)
    if noise:
        draft.set("train.neftune_noise_alpha", noise)


def _choices_of(setting: str) -> tuple[str, ...]:
    return get_args(Train.model_fields[setting].annotation)


def carry_warmup(draft: Draft, config: Config) -> None:
    """Sets the warm-up from `warmup_steps`, or else `warmup_ratio`. The data and the batch size must be set first."""
    ratio = config.get("warmup_ratio", Share, 0.0)
    steps = config.get("warmup_steps", NonNegative)
    carry_warmup_steps(draft, config, steps or ratio)


def carry_warmup_steps(draft: Draft, config: Config, steps: float) -> None:
    """Sets the warm-up from a number of steps. Below 1, transformers takes that number as a share."""
    if steps < 1:
        draft.set("train.warmup_ratio", steps)
        return
    total = draft.steps()
    if total:
        set_warmup_steps(draft, int(steps), total)
        if steps >= total:
            draft.lose(config, "warmup_steps", f"a trial has only {total:,} steps, so its warm-up is shorter.")
    else:
        default = Train().warmup_ratio
        draft.set("train.warmup_ratio", default, f"in place of {steps:g} steps")
        why = f"the data is not here to count, so warmup_ratio is {default}. Set it to {steps:g} over a trial's steps."
        draft.lose(config, "warmup_steps", why)


def set_warmup_steps(draft: Draft, steps: int, total: int) -> None:
    """Sets a `warmup_ratio` of few digits that gives so many steps of the total."""
    steps = min(steps, total - 1)
    scale = 10 ** (len(str(total)) + 1)
    ratio = math.floor(steps * scale / total) / scale  # down, since the trainer rounds the steps up
    draft.set("train.warmup_ratio", ratio, f"{steps:,} of {total:,} steps")
