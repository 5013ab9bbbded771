"""Converts a config for TRL's command line, which has its script's, trainer's and model's arguments in one mapping.

Its defaults are those of TRL 1.20.
"""

import re
from functools import partial
from pathlib import Path

from sweeper.importers import trl_grpo
from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.importers.shared import datasets, keys, model, packing, sharding, sources, training
from sweeper.importers.shared.datasets import Dataset, RowFormat
from sweeper.spec.values import Count, Positive

_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "orpo": 1e-6, "reward": 1e-4, "grpo": 1e-6}
# What each of these keys turns on, which sweeper cannot train.
_REFUSED = {
    "normalize_advantages": "RLOO", "reward_clip_range": "RLOO",
    "reward_model_path": "PPO or online DPO", "desirable_weight": "KTO", "undesirable_weight": "KTO",
    "cpo_alpha": "CPO", "simpo_gamma": "SimPO", "teacher_model_name_or_path": "distillation",
}  # fmt: skip
# The file does not name the command that it was for, but these keys belong to one.
_TRAINER_KEYS = {
    "grpo": ("reward_funcs", "num_generations", "reward_model_name_or_path", "reward_weights"),
    "reward": ("center_rewards_coefficient",),
    "sft": ("packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss", "max_seq_length"),
    "dpo": ("precompute_ref_log_probs", "label_smoothing", "f_divergence_type", "sync_ref_model", "loss_weights"),
}
_LOSSES = {"sft": ("nll", "chunked_nll"), "dpo": ("sigmoid", "ipo")}
_OTHER_TRAINERS = {"kto", "rloo", "ppo", "cpo"}
# Keys that change no weights.
_HARMLESS = rf"""{keys.HARMLESS}
    | env | ignore_bias_buffers | packing_strategy | shuffle_dataset | lora_task_type | generate_during_eval
    | ref_model_(mixup_alpha|sync_steps) | discopop_tau | f_alpha_divergence_coef
"""
# Keys that change nothing while they are off.
_OFF = ("dataset_streaming", "label_smoothing", "use_weighting", "sync_ref_model", "center_rewards_coefficient")
_NEUTRAL = keys.NEUTRAL | dict.fromkeys(_OFF, False)
_NEUTRAL |= {"truncation_mode": "keep_start", "f_divergence_type": "reverse_kl", "disable_dropout": True}
_ROWS_PACKED_TOGETHER = 1000  # a batch of `Dataset.map`
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_PROMPTS_TOO = "as in TRL, the prompts are trained on too"


def convert(draft: Draft, config: Config) -> None:
    for key, method in _REFUSED.items():
        if config.has(key):
            raise config.cannot_train(key, method, f"It has {', '.join(_LEARNING_RATES)}.")
    train, evaluation = _datasets(draft, config)
    datasets.carry_datasets(draft, train, evaluation)
    columns = draft.data.columns(train[0].sources[0])
    _objective(draft, config, columns)
    _adapters(draft, config)
    _model(draft, config)
    training.carry_trainer_arguments(draft, config, default_learning_rate=_LEARNING_RATES[draft.objective])
    if draft.objective == "grpo":
        trl_grpo.carry(draft, config)
    else:
        _max_length(draft, config)
    if draft.objective == "sft":
        _loss_targets(draft, config, columns)
    datasets.carry_held_out(draft, config, "test_split_size")
    if draft.objective == "sft" and config.switch("packing"):
        _packing(draft, config)
    training.carry_warmup(draft, config)
    sharding.carry_sharding(draft, config)
    if draft.objective == "grpo":
        draft.lose_unread(config, _HARMLESS + trl_grpo.HARMLESS, _NEUTRAL | trl_grpo.NEUTRAL)
    else:
        draft.lose_unread(config, _HARMLESS, _NEUTRAL)


def _datasets(draft: Draft, config: Config) -> tuple[list[Dataset], list[Dataset]]:
    """Returns the datasets to train on, and those to evaluate on."""
    train_split = config.text("dataset_train_split", "train")
    test_split = config.text("dataset_test_split", "test")
    if mixture := config.sections("datasets"):
        config.skip("dataset_name", "dataset_config")
        return _mixture(draft, mixture), []
    subset = config.text(config.first_written("dataset_config", "dataset_config_name"))
    train = _dataset(draft, config, "dataset_name", subset, train_split)
    eval_strategy = config.text(config.first_written("eval_strategy", "evaluation_strategy"), "no")
    if eval_strategy.lower() in ("no", "false") or _is_one_file(train):
        return [train], []
    return [train], [_dataset(draft, config, "dataset_name", subset, test_split, is_eval=True)]


def _mixture(draft: Draft, entries: list[Config]) -> list[Dataset]:
    mixture = []
    for entry in entries:
        split = entry.text("split", "train")
        mixture.append(_dataset(draft, entry, "path", entry.text("name"), split))
    for entry in entries:
        if entry.has("data_dir"):
            raise entry.error("data_dir", "picks files of a dataset. Give their local paths as data_files.")
        draft.lose_unread(entry)
    return mixture


def _dataset(draft: Draft, config: Config, key: str, subset: str | None, split: str, is_eval: bool = False) -> Dataset:
    return Dataset(config, key, sources.as_load_dataset(draft, config, key, subset, split, is_eval), RowFormat())


def _is_one_file(dataset: Dataset) -> bool:
    """Returns whether a dataset is a file, which has no test split. The file may be missing."""
    path = dataset.config.path(dataset.config.required(dataset.key, "the dataset"))
    return path.is_file() or (isinstance(dataset.sources[0], str) and not path.is_dir())


def _objective(draft: Draft, config: Config, columns: list[str] | None) -> None:
    losses = config.names("loss_type")
    objective = draft.requested_objective
    if objective is None:
        objective, why = _objective_by_keys(config, losses) or _objective_by_name(config) or _likeliest(config, columns)
        if objective == "grpo":  # RLOO has the same keys, so a file that is named for it is refused
            _objective_by_name(config)
        draft.assume(f"The config is for TRL's {objective} trainer, {why}. If it is not, give --objective.")
    draft.set("train.objective", objective)
    if objective != "grpo":
        _refuse_other_losses(config, objective, losses)
    if objective in ("dpo", "orpo"):
        draft.set("train.beta", config.get("beta", Positive, 0.1))
    if objective == "dpo":
        draft.set("train.dpo_loss", losses[0] if losses else "sigmoid")


def _refuse_other_losses(config: Config, objective: str, losses: list[str]) -> None:
    known = _LOSSES.get(objective, ())
    if len(losses) > 1 or not set(losses).issubset(known):
        fix = f"For {objective} it has {' and '.join(known) or 'no choice of loss'}."
        raise config.cannot_train("loss_type", f"the loss {' with '.join(losses)}", fix)


def _objective_by_keys(config: Config, losses: list[str]) -> tuple[str, str] | None:
    """Returns the objective and the reason, if a key belongs to only one trainer."""
    if config.text("lora_task_type") == "SEQ_CLS":
        return "reward", "by its lora_task_type"
    for objective, trainer_keys in _TRAINER_KEYS.items():
        for key in trainer_keys:
            if config.has(key):
                return objective, f"by its {key}"
    if not losses:
        return None
    if losses[0] in (*_LOSSES["sft"], "dft"):
        return "sft", "by its loss_type"
    return "dpo", "by its loss_type"


def _objective_by_name(config: Config) -> tuple[str, str] | None:
    """Returns the objective and the reason, if the file's name has that of only one trainer."""
    words = set(re.findall(r"[a-z]+", Path(config.document.name).stem.lower()))
    if refused := sorted(words & _OTHER_TRAINERS):
        raise config.document.error(
            (), f"by its name this is for {refused[0]}, which sweeper cannot train. If it is not, give --objective."
        )
    objectives = words.intersection(_LEARNING_RATES)
    if len(objectives) == 1:
        return objectives.pop(), "by its name"
    return None


def _likeliest(config: Config, columns: list[str] | None) -> tuple[str, str]:
    """Returns the likeliest objective and the reason, where neither the keys nor the file's name settle it."""
    if config.has("beta"):
        return "dpo", "by its beta"
    if columns is None:
        return "sft", "since nothing in it says otherwise"
    if "chosen" in columns and "rejected" in columns:
        return "dpo", "by the data's columns"
    return "sft", "by the data's columns"


def _adapters(draft: Draft, config: Config) -> None:
    if not config.switch("use_peft"):
        draft.set("train.method", "full")
        config.skip("use_rslora", "use_dora")
        config.skip_prefixed("lora_")
        return
    draft.set("train.method", "lora")
    draft.set("train.lora_r", config.get("lora_r", Count, 16))
    draft.set("train.lora_alpha", config.get("lora_alpha", Positive, 32))
    has_pairs = draft.objective not in ("sft", "grpo")
    is_dropout_off = draft.objective != "sft" and config.switch("disable_dropout", has_pairs)
    if has_pairs and not is_dropout_off:
        draft.lose(config, "disable_dropout", "the adapters keep their dropout, but the model's own is off for pairs.")
    model.carry_dropout(draft, config, default=0.05, is_turned_off=is_dropout_off)
    model.carry_target_modules(draft, config, "lora_target_modules", config.names("lora_target_modules"))
    modules_to_save = config.names("lora_modules_to_save")
    if draft.objective == "reward":  # Its head is always trained whole.
        modules_to_save = [name for name in modules_to_save if name not in ("score", "classifier")]
    draft.set("train.modules_to_save", modules_to_save)
    draft.set_if_on("train.use_rslora", config.switch("use_rslora"))
    draft.set_if_on("train.use_dora", config.switch("use_dora"))


def _model(draft: Draft, config: Config) -> None:
    model.carry_model(draft, config, "model_name_or_path", "model_revision")
    _quantization(draft, config)
    draft.set("model.dtype", _dtype(config))
    if config.text("attn_implementation") == "eager":
        draft.set("model.attention", "eager")
    if template := config.text("chat_template_path"):
        if template.endswith((".jinja", ".j2")):
            model.carry_template_file(draft, config, "chat_template_path", template)
        else:
            draft.lose(config, "chat_template_path", "the model's own template is used. See model.chat_template.")


def _quantization(draft: Draft, config: Config) -> None:
    kind_in_4bit = config.text("bnb_4bit_quant_type", "nf4")
    double_quant = config.switch("use_bnb_nested_quant")
    in_4bit = config.switch("load_in_4bit")
    in_8bit = config.switch("load_in_8bit")
    if in_4bit:
        model.carry_quantization(draft, config, "load_in_4bit", kind_in_4bit, double_quant)
    else:
        model.carry_quantization(draft, config, "load_in_8bit", "int8" if in_8bit else "none")


def _dtype(config: Config) -> str | None:
    """Returns the precision, or None for `auto`."""
    loaded_as = config.text(config.first_written("dtype", "torch_dtype"), "float32")
    bf16 = config.get("bf16", bool)
    fp16 = config.switch("fp16")
    if bf16:
        return "bf16"
    if fp16:
        return "fp16"
    if bf16 is None:  # Left out, bf16 is on.
        return None
    return _DTYPES.get(loaded_as)


def _max_length(draft: Draft, config: Config) -> None:
    is_null = "max_length" in config.values and config.values["max_length"] is None
    if is_null and not config.has("max_seq_length"):
        draft.set("data.max_length", "auto", "the config has no limit")
    else:
        key = config.first_written("max_length", "max_seq_length")
        datasets.set_truncation(draft, config.get(key, datasets.MaxLength, 1024))
    if draft.objective == "reward":
        draft.set("data.too_long", "drop")


def _loss_targets(draft: Draft, config: Config, columns: list[str] | None) -> None:
    """Puts the loss on the tokens that TRL trains on, which depend on the rows' columns."""
    text_column = config.text("dataset_text_field", "text")
    assistant_only = config.switch("assistant_only_loss")
    completion_only = config.get("completion_only_loss", bool)
    if assistant_only:
        return
    if columns is None:
        _loss_targets_of_unseen_rows(draft, config, text_column, completion_only)
    elif "prompt" in columns and "completion" in columns:
        draft.set("data.columns", {"prompt": "prompt", "completion": "completion"})
        if completion_only is False:
            draft.set("data.loss_on", "all")
    elif "messages" in columns or "conversations" in columns:
        draft.set("data.loss_on", "all", _PROMPTS_TOO)
    else:
        draft.set("data.columns", {"text": text_column})


def _loss_targets_of_unseen_rows(draft: Draft, config: Config, text_column: str, completion_only: bool | None) -> None:
    if completion_only:
        return
    if text_column != "text":
        draft.set("data.columns", {"text": text_column})
    elif completion_only is False:
        draft.set("data.loss_on", "all", _PROMPTS_TOO)
    else:
        draft.lose(
            config,
            "assistant_only_loss",
            "the data is not here to look at. If its rows are `messages`, TRL trained on every turn: set loss_on: all.",
        )


def _packing(draft: Draft, config: Config) -> None:
    length = draft.settings["data.max_length"]
    if length == "auto":
        raise config.error("packing", "needs a max_length. Add it.")
    strategy = config.text("packing_strategy", "bfd")
    if strategy not in ("bfd", "bfd_split", "wrapped"):
        raise config.error("packing_strategy", "must be one of bfd, bfd_split, wrapped.")
    if strategy != "bfd" and "text" in draft.settings.get("data.columns", {}):
        draft.set("data.too_long", "split", f"as {strategy} packing does")
    packer: packing.Packer
    if strategy == "wrapped":
        packer = partial(packing.end_to_end, capacity=length)
    else:
        packer = partial(packing.best_fit_decreasing, capacity=length, group_size=_ROWS_PACKED_TOGETHER)
    packing.carry_packing(draft, config, "packing", packer)
