"""The model and the hyperparameters, as far as the tools agree: all three build on transformers and PEFT."""

import math
import re
from typing import Annotated, get_args

from pydantic import Field

from sweeper.importers.config import Amount, Config, Share
from sweeper.importers.conversion import Conversion
from sweeper.spec.settings import Train
from sweeper.spec.values import Count, Positive, Whole

Length = Annotated[Whole, Field(ge=2)]

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# Keys that change no weights: logging, saving, publishing, credentials, evaluation, speed and memory.
HARMLESS = r"""
    (logging|log|save|hub|push_to_hub|wandb|mlflow|comet|swanlab|trackio|ddp|ray|torch_compile|liger|profiler)(_.*)?
    | .*_(api_key|secret|password) | (hf|hf_hub|ms_hub|om_hub|auth|use_auth|hf_use_auth)_token | token
    | use_(wandb|mlflow|comet|swanlab|tensorboard|ray|cpu|cache|liger_kernel) | report_to | run_name | project
    | (overwrite_)?output_dir | cache_dir | disable_tqdm | debug | local_rank | skip_memory_metrics | include_.*
    | do_(train|eval|predict) | (eval|evaluation)_strategy | (per_device_)?eval_batch_size | .*_full_eval
    | eval_(steps|delay|on_start|accumulation_steps|packing|do_concat_batches|use_gather_object)
    | batch_eval_metrics | prediction_loss_only | metric_for_best_model | greater_is_better | load_best_model_at_end
    | (gradient|activation)_checkpointing(_kwargs)? | activation_offloading | torch_empty_cache_steps | tf32
    | dataloader_(?!drop_last).* | dataset_num_proc | remove_unused_columns | low_cpu_mem_usage | full_determinism
    | pad_to_multiple_of | padding_free | pad_token | precompute_ref_.* | bnb_4bit_quant_storage
"""
# The values at which these do what sweeper does.
NEUTRAL = {
    "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8, "label_smoothing_factor": 0,
    "average_tokens_across_devices": True, "train_sampling_strategy": "random", "group_by_length": False,
    "dataloader_drop_last": False, "auto_find_batch_size": False, "resume_from_checkpoint": False,
    "streaming": False,
}  # fmt: skip
# The tools' names for the chat templates that sweeper has by name.
_TEMPLATES = {name: name for name in ("chatml", "llama3", "gemma", "gemma3", "qwen3", "cohere")}
_TEMPLATES |= {"qwen": "qwen2_5", "qwen_25": "qwen2_5", "phi": "phi3", "phi_3": "phi3", "phi_35": "phi3_5"}


def folder_or_id(out: Conversion, config: Config, name: str, written: str) -> str:
    if "://" in written:
        raise config.error(name, "is a URL. Download it, and give the folder.")
    if not (folder := config.path(written)).is_dir():
        if HUB_ID.fullmatch(written):
            return written
        out.assumed.append(f"{config.label(name)}: {folder} is not here. Put it there, or mend the spec.")
    return str(folder)


def carry_model(out: Conversion, config: Config, name: str, revision: str) -> None:
    written = config.required(name, "the model's Hub id or folder")
    out.set("model.name", folder_or_id(out, config, name, written))
    out.set("model.revision", None if config.text(revision) == "main" else config.text(revision))
    out.set("model.trust_remote_code", config.switch("trust_remote_code") or None)
    out.set("seed", config.get("seed", Annotated[Whole, Field(ge=0, lt=2**32)], 42))


def carry_adapter(out: Conversion, config: Config, name: str, written: str, is_frozen: bool) -> None:
    out.set("model.adapter", folder_or_id(out, config, name, written))
    if not is_frozen and out.settings["train.method"] == "lora":
        out.lose(config, name, "this adapter is not trained further: it stays frozen beside a new one.")


def carry_quantization(out: Conversion, config: Config, name: str, kind: str, double: bool = True) -> None:
    if kind not in ("none", "int8", "nf4", "fp4"):
        raise config.cannot_train(name, f"quantisation as {kind}", "Use nf4 or fp4.")
    if kind != "none" and out.settings["train.method"] == "full":
        raise config.cannot_train(name, "full tuning of quantised weights", "Remove it, or train adapters.")
    out.set("model.quantization", kind)
    out.set("model.double_quant", double if kind.endswith("4") else None)


def carry_template(out: Conversion, config: Config, name: str, written: str) -> None:
    if ours := _TEMPLATES.get(written):
        out.set("model.chat_template", ours)
        out.assumed.append(f"{config.label(name)}: {written} is taken to be sweeper's chat template {ours}.")
    else:
        out.lose(config, name, f"sweeper has no template {written}, and uses the model's own. See model.chat_template.")


def template_file(config: Config, name: str) -> str:
    if not (path := config.path(config.text(name))).is_file():
        raise config.error(name, f"names {path}, which is not here. Run this in the folder where you train.")
    return str(path)


def carry_targets(out: Conversion, config: Config, name: str, targets: str | list[str]) -> None:
    if not targets:
        targets = ["q_proj", "v_proj"]
        out.assumed.append(
            f"{config.label(name)} is not set, so it is PEFT's choice for Llama, Mistral, Qwen and Gemma: "
            "q_proj and v_proj."
        )
    elif isinstance(targets, list) and len(targets) == 1 and not re.fullmatch(r"[\w.]+", targets[0]):
        targets = targets[0]
    try:
        Train(target_modules=targets)
    except ValueError:
        raise config.error(name, "must be a list of layers' names, or a regular expression.") from None
    out.set("train.target_modules", targets)


def carry_dropout(out: Conversion, config: Config, default: float, is_turned_off: bool) -> None:
    """Trainers for pairs turn off every dropout layer once the adapters are in place, and so theirs too."""
    dropout = config.get("lora_dropout", Share, default)
    if dropout and is_turned_off:
        out.set("train.lora_dropout", 0.0, f"the config's trainer turns off its {dropout:g} for pairs")
        out.assumed.append(f"lora_dropout was 0, not {dropout:g}: the {out.objective} trainer turns all dropout off.")
    else:
        out.set("train.lora_dropout", dropout)


def carry_batch(out: Conversion, per_device: int, accumulation: int, sharing: int = 1) -> None:
    """`sharing` GPUs work on the same examples."""
    gpus = max(1, out.given.gpus // sharing)
    devices = f"{gpus} GPU{'s' * (gpus > 1)}" if sharing == 1 else f"{gpus} x {sharing} GPUs that share their examples"
    product = f"{per_device} per device x {accumulation} accumulated x {devices}"
    out.set("train.batch_size", per_device * accumulation * gpus, product)


def carry_length(out: Conversion, config: Config, epochs: str, default: float) -> None:
    if (steps := config.get("max_steps", Whole, 0)) > 0:
        config.skip(epochs)
        out.set("train.max_steps", steps)
    else:
        out.set("train.epochs", config.get(epochs, Positive, default))


def carry_optimizer(out: Conversion, config: Config, optimizer: str, scheduler: str, usual_schedule: str) -> None:
    kind = config.text(optimizer, "adamw_torch_fused").replace("adamw_bnb_8bit", "adamw_8bit")
    if kind not in get_args(Train.model_fields["optimizer"].annotation):
        out.lose(config, optimizer, f"sweeper has no {kind}, and uses AdamW.")
        kind = "adamw_torch_fused"
    schedule = config.text(scheduler, usual_schedule)
    if schedule not in get_args(Train.model_fields["lr_scheduler"].annotation):
        nearest = "linear" if schedule == "polynomial" else "cosine"
        out.lose(config, scheduler, f"sweeper has no {schedule}, and uses {nearest}.")
        schedule = nearest
    out.set("train.optimizer", kind)
    out.set("train.lr_scheduler", schedule)
    out.set("train.weight_decay", config.get("weight_decay", Amount, 0.0))
    out.set("train.max_grad_norm", config.get("max_grad_norm", Amount, 1.0))
    noise = config.first("neftune_noise_alpha", "noisy_embedding_alpha")
    out.set("train.neftune_noise_alpha", config.get(noise, Amount) or None)


def carry_warmup(out: Conversion, config: Config) -> None:
    """The data and the batch size must be carried over first."""
    ratio = config.get("warmup_ratio", Share, 0.0)
    carry_warmup_steps(out, config, config.get("warmup_steps", Amount) or ratio)


def carry_warmup_steps(out: Conversion, config: Config, steps: float) -> None:
    """Below 1, transformers takes `steps` as a share."""
    if steps < 1:
        out.set("train.warmup_ratio", steps)
    elif total := out.steps():
        set_warmup_steps(out, int(steps), total)
        if steps >= total:
            out.lose(config, "warmup_steps", f"a trial has only {total:,} steps, so its warm-up is shorter.")
    else:
        usual = Train().warmup_ratio
        out.set("train.warmup_ratio", usual, f"in place of {steps:g} steps")
        why = f"the data is not here to count, so warmup_ratio is {usual}. Set it to {steps:g} over a trial's steps."
        out.lose(config, "warmup_steps", why)


def set_warmup_steps(out: Conversion, steps: int, total: int) -> None:
    steps, scale = min(steps, total - 1), 10 ** (len(str(total)) + 1)
    ratio = math.floor(steps * scale / total) / scale  # down, since the trainer rounds the steps up
    out.set("train.warmup_ratio", ratio, f"{steps:,} of {total:,} steps")


def carry_trainer_arguments(out: Conversion, config: Config, learning_rate: float) -> None:
    """transformers' `TrainingArguments`, with its defaults. The warm-up comes later."""
    out.set("train.learning_rate", config.get("learning_rate", Positive, learning_rate))
    per_device = config.get("per_device_train_batch_size", Count, 8)
    carry_batch(out, per_device, config.get("gradient_accumulation_steps", Count, 1))
    carry_length(out, config, "num_train_epochs", 3.0)
    carry_optimizer(out, config, "optim", "lr_scheduler_type", "linear")
