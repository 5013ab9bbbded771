"""A config for TRL's command line: its script's, its trainer's and its model's arguments in one mapping.

Its defaults are those of TRL 1.20.
"""

import re
from functools import partial
from pathlib import Path

from sweeper.importers import datasets, packing, sources, training
from sweeper.importers.config import Config
from sweeper.importers.conversion import Conversion
from sweeper.importers.datasets import Dataset, Layout
from sweeper.importers.sharding import carry_sharding
from sweeper.spec.values import Count, Positive

LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "orpo": 1e-6, "reward": 1e-4}
_REFUSED = {
    "reward_funcs": "GRPO or RLOO", "num_generations": "GRPO or RLOO", "reward_model_name_or_path": "GRPO or RLOO",
    "reward_model_path": "PPO or online DPO", "desirable_weight": "KTO", "undesirable_weight": "KTO",
    "cpo_alpha": "CPO", "simpo_gamma": "SimPO", "teacher_model_name_or_path": "distillation",
}  # fmt: skip
# The file does not name the command that it was for, but these keys belong to one.
_OWN_KEYS = {
    "reward": ("center_rewards_coefficient",),
    "sft": ("packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss", "max_seq_length"),
    "dpo": ("precompute_ref_log_probs", "label_smoothing", "f_divergence_type", "sync_ref_model", "loss_weights"),
}
_SFT_LOSSES = ("nll", "chunked_nll")
_HARMLESS = rf"""{training.HARMLESS}
    | env | ignore_bias_buffers | packing_strategy | shuffle_dataset | lora_task_type | generate_during_eval
    | ref_model_(mixup_alpha|sync_steps) | discopop_tau | f_alpha_divergence_coef
"""
_OFF = ("dataset_streaming", "label_smoothing", "use_weighting", "sync_ref_model", "center_rewards_coefficient")
_NEUTRAL = training.NEUTRAL | dict.fromkeys(_OFF, False)
_NEUTRAL |= {"truncation_mode": "keep_start", "f_divergence_type": "reverse_kl", "disable_dropout": True}
_ROWS_PACKED_TOGETHER = 1000  # a batch of `Dataset.map`
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def convert(out: Conversion, config: Config) -> None:
    for name, what in _REFUSED.items():
        if config.has(name):
            raise config.cannot_train(name, what, f"It has {', '.join(LEARNING_RATES)}.")
    train, evaluation = _datasets(out, config)
    datasets.carry_datasets(out, train, evaluation)
    columns = out.given.columns_of(train[0].sources[0])
    _objective(out, config, columns)
    _adapters(out, config)
    _model(out, config)
    training.carry_trainer_arguments(out, config, LEARNING_RATES[out.objective])
    _rows(out, config, columns)
    datasets.carry_held_out(out, config, "test_split_size")
    if out.objective == "sft" and config.switch("packing"):
        _packing(out, config)
    training.carry_warmup(out, config)
    carry_sharding(out, config)
    out.lose_the_rest(config, _HARMLESS, _NEUTRAL)


def _datasets(out: Conversion, config: Config) -> tuple[list[Dataset], list[Dataset]]:
    def named(entry: Config, key: str, subset: str, split: str, is_eval: bool = False) -> Dataset:
        return Dataset(entry, key, sources.loaded(out, entry, key, entry.text(subset), split, is_eval), Layout())

    splits = config.text("dataset_train_split", "train"), config.text("dataset_test_split", "test")
    if mixture := config.sections("datasets"):
        config.skip("dataset_name", "dataset_config")
        train = [named(entry, "path", "name", entry.text("split", "train")) for entry in mixture]
        for entry in mixture:
            if entry.has("data_dir"):
                raise entry.error("data_dir", "picks files of a dataset. Give their local paths as data_files.")
            out.lose_the_rest(entry)
        return train, []
    subset = config.first("dataset_config", "dataset_config_name")
    train = [named(config, "dataset_name", subset, splits[0])]
    is_evaluated = config.text(config.first("eval_strategy", "evaluation_strategy"), "no").lower() not in (
        "no",
        "false",
    )
    path = config.path(config.text("dataset_name"))
    is_one_file = path.is_file() or (isinstance(train[0].sources[0], str) and not path.is_dir())
    if not is_evaluated or is_one_file:
        return train, []
    return train, [named(config, "dataset_name", subset, splits[1], is_eval=True)]


def _objective(out: Conversion, config: Config, columns: list[str] | None) -> None:
    losses = config.names("loss_type")
    if (objective := out.given.objective) is None:
        objective, why = _likely_objective(config, losses, columns)
        out.assumed.append(f"The config is for TRL's {objective} trainer, {why}. If it is not, give --objective.")
    out.set("train.objective", objective)
    known = {"sft": _SFT_LOSSES, "dpo": ("sigmoid", "ipo")}.get(objective, ())
    if len(losses) > 1 or not {*losses} <= {*known}:
        mend = f"For {objective} it has {' and '.join(known) or 'no choice of loss'}."
        raise config.cannot_train("loss_type", f"the loss {' with '.join(losses)}", mend)
    if objective in ("dpo", "orpo"):
        out.set("train.beta", config.get("beta", Positive, 0.1))
    if objective == "dpo":
        out.set("train.dpo_loss", losses[0] if losses else "sigmoid")


def _likely_objective(config: Config, losses: list[str], columns: list[str] | None) -> tuple[str, str]:
    if config.text("lora_task_type") == "SEQ_CLS":
        return "reward", "by its lora_task_type"
    for objective, keys in _OWN_KEYS.items():
        if config.has(key := config.first(*keys)):
            return objective, f"by its {key}"
    if losses:
        return "sft" if losses[0] in (*_SFT_LOSSES, "dft") else "dpo", "by its loss_type"
    words = {*re.findall(r"[a-z]+", Path(config.document.name).stem.lower())}
    if others := sorted(words & {"kto", "grpo", "rloo", "ppo", "cpo"}):
        raise config.document.error(
            (), f"by its name this is for {others[0]}, which sweeper cannot train. If it is not, give --objective."
        )
    if len(named := words & {*LEARNING_RATES}) == 1:
        return named.pop(), "by its name"
    if config.has("beta"):
        return "dpo", "by its beta"
    if columns is None:
        return "sft", "since nothing in it says otherwise"
    return "dpo" if {"chosen", "rejected"} <= {*columns} else "sft", "by the data's columns"


def _adapters(out: Conversion, config: Config) -> None:
    out.set("train.method", "lora" if config.switch("use_peft") else "full")
    if not config.switch("use_peft"):
        config.skip("use_rslora", "use_dora", *(name for name in config.values if name.startswith("lora_")))
        return
    out.set("train.lora_r", config.get("lora_r", Count, 16))
    out.set("train.lora_alpha", config.get("lora_alpha", Positive, 32))
    has_no_dropout = out.objective != "sft" and config.switch("disable_dropout", True)
    if out.objective != "sft" and not has_no_dropout:
        out.lose(config, "disable_dropout", "the adapters keep their dropout, but the model's own is off for pairs.")
    training.carry_dropout(out, config, 0.05, is_turned_off=has_no_dropout)
    training.carry_targets(out, config, "lora_target_modules", config.names("lora_target_modules"))
    heads = ("score", "classifier") if out.objective == "reward" else ()  # always trained whole
    out.set("train.modules_to_save", [name for name in config.names("lora_modules_to_save") if name not in heads])
    for name in ("use_rslora", "use_dora"):
        out.set(f"train.{name}", config.switch(name) or None)


def _model(out: Conversion, config: Config) -> None:
    training.carry_model(out, config, "model_name_or_path", "model_revision")
    kind, double = config.text("bnb_4bit_quant_type", "nf4"), config.switch("use_bnb_nested_quant")
    in_4bit, in_8bit = config.switch("load_in_4bit"), config.switch("load_in_8bit")
    name = "load_in_4bit" if in_4bit else "load_in_8bit"
    training.carry_quantization(out, config, name, kind if in_4bit else "int8" if in_8bit else "none", double)
    loaded_as = _DTYPES.get(config.text(config.first("dtype", "torch_dtype"), "float32"))
    bf16, fp16 = config.get("bf16", bool), config.switch("fp16")  # left out, bf16 is on
    out.set("model.dtype", "bf16" if bf16 else "fp16" if fp16 else None if bf16 is None else loaded_as)
    out.set("model.attention", "eager" if config.text("attn_implementation") == "eager" else None)
    if template := config.text("chat_template_path"):
        if template.endswith((".jinja", ".j2")):
            out.set("model.chat_template", training.template_file(config, "chat_template_path"))
        else:
            out.lose(config, "chat_template_path", "the model's own template is used. See model.chat_template.")


def _packing(out: Conversion, config: Config) -> None:
    if (length := out.settings["data.max_length"]) == "auto":
        raise config.error("packing", "needs a max_length. Add it.")
    strategy = config.text("packing_strategy", "bfd")
    if strategy not in ("bfd", "bfd_split", "wrapped"):
        raise config.error("packing_strategy", "must be one of bfd, bfd_split, wrapped.")
    if strategy != "bfd" and "text" in out.settings.get("data.columns", {}):
        out.set("data.too_long", "split", f"as {strategy} packing does")
    packer: packing.Packer
    if strategy == "wrapped":
        packer = partial(packing.end_to_end, capacity=length)
    else:
        packer = partial(packing.best_fit_decreasing, capacity=length, group=_ROWS_PACKED_TOGETHER)
    packing.carry_packing(out, config, "packing", packer)


def _rows(out: Conversion, config: Config, columns: list[str] | None) -> None:
    if config.values.get("max_length", 0) is None and not config.has("max_seq_length"):
        out.set("data.max_length", "auto", "the config has no limit")
    else:
        datasets.carry_length(out, config.get(config.first("max_length", "max_seq_length"), training.Length, 1024))
    if out.objective == "reward":
        out.set("data.too_long", "drop")
    if out.objective != "sft":
        return
    text, on_assistant = config.text("dataset_text_field", "text"), config.switch("assistant_only_loss")
    on_completion = config.get("completion_only_loss", bool)
    if on_assistant or (columns is None and on_completion):
        return
    if columns is None and text == "text" and on_completion is None:
        why = (
            "the data is not here to look at. If its rows are `messages`, TRL trained on every turn: set loss_on: all."
        )
        out.lose(config, "assistant_only_loss", why)
    elif columns is not None and {"prompt", "completion"} <= {*columns}:
        out.set("data.columns", {"prompt": "prompt", "completion": "completion"})
        out.set("data.loss_on", "all" if on_completion is False else None)
    elif {"messages", "conversations"} & {*(columns or ())} or (columns is None and text == "text"):
        out.set("data.loss_on", "all", "as in TRL, the prompts are trained on too")
    else:
        out.set("data.columns", {"text": text})
