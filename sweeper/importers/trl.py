"""Converts a config for TRL's command line, which has its script's, trainer's and model's arguments in one mapping.

Its defaults are those of TRL 1.20.
"""

from functools import partial

from sweeper.importers import trl_grpo, trl_objective
from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.importers.shared import datasets, keys, model, packing, sharding, sources, training
from sweeper.importers.shared.datasets import Dataset, RowFormat
from sweeper.spec.values import Count, Positive

_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "orpo": 1e-6, "reward": 1e-4, "grpo": 1e-6}
DATA_KEYS = (
    "datasets", "dataset_name", "dataset_config", "dataset_config_name", "dataset_train_split", "dataset_test_split",
    "data_files", "revision",
)  # fmt: skip
# Keys that change no weights.
_HARMLESS = rf"""{keys.HARMLESS}
    | env | ignore_bias_buffers | packing_strategy | shuffle_dataset | lora_task_type | generate_during_eval
    | ref_model_(mixup_alpha|sync_steps) | discopop_tau | f_alpha_divergence_coef | preprocessing_num_workers
    | use_flash_attention_2
"""
# Keys that change nothing while they are off.
_OFF = ("dataset_streaming", "label_smoothing", "use_weighting", "sync_ref_model", "center_rewards_coefficient")
_NEUTRAL = keys.NEUTRAL | dict.fromkeys(_OFF, False)
_NEUTRAL |= {"truncation_mode": "keep_start", "f_divergence_type": "reverse_kl", "disable_dropout": True}
_ROWS_PACKED_TOGETHER = 1000  # a batch of `Dataset.map`
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_PROMPTS_TOO = "as in TRL, the prompts are trained on too"


def convert(draft: Draft, config: Config) -> None:
    trl_objective.refuse_other_trainers(config)
    if draft.given_data:
        columns = datasets.carry_given_data(draft, config, DATA_KEYS)
    else:
        train, evaluation = _datasets(draft, config)
        datasets.carry_datasets(draft, train, evaluation)
        columns = draft.data.columns(train[0].sources[0])
    trl_objective.carry_objective(draft, config, columns)
    carry_trainer(draft, config, columns)
    datasets.carry_held_out(draft, config, "test_split_size")
    if draft.objective == "sft" and config.switch("packing"):
        carry_packing(draft, config, default_strategy="bfd")
    finish(draft, config)


def carry_trainer(draft: Draft, config: Config, columns: list[str] | None, adds_bos: bool = False) -> None:
    """Carries over the model and the hyperparameters, once the data and the objective are set.

    `adds_bos` says whether the config's script had the tokenizer put BOS before a chat, which TRL does not.
    """
    _adapters(draft, config)
    _model(draft, config)
    _tokenizer(draft, config)
    training.carry_trainer_arguments(draft, config, default_learning_rate=_LEARNING_RATES[draft.objective])
    if draft.objective == "grpo":
        trl_grpo.carry(draft, config)
    else:
        _max_length(draft, config)
    if draft.objective == "sft":
        if columns is None and config.has("chat_template") and not config.has("dataset_text_field"):
            columns = ["messages"]
            draft.assume("The config has a chat_template, so its rows are taken to be conversations under messages.")
        _loss_targets(draft, config, columns)
        if config.has("chat_template") and "messages" in (columns or []):
            _templated_chats(draft, config, adds_bos)


def finish(draft: Draft, config: Config) -> None:
    """Carries over what depends on the final batch size, and lists the keys that are left."""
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
    if not dataset.config.has(dataset.key):  # It has only data_files.
        return True
    path = dataset.config.path(dataset.config.text(dataset.key, ""))
    return path.is_file() or (isinstance(dataset.sources[0], str) and not path.is_dir())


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


def _tokenizer(draft: Draft, config: Config) -> None:
    key = config.first_written("chat_template", "chat_template_path")
    if template := config.text(key):
        _chat_template(draft, config, key, template)
    if config.text("tokenizer_name_or_path") not in (None, config.text("model_name_or_path")):
        why = "the model's own tokenizer is used. See model.chat_template and model.added_tokens."
        draft.lose(config, "tokenizer_name_or_path", why)
    if config.text("eos_token"):
        draft.lose(config, "eos_token", "the tokenizer keeps its own. An answer in a chat ends as its template says.")


def _chat_template(draft: Draft, config: Config, key: str, written: str) -> None:
    if "{" in written:
        draft.set("model.chat_template", written)
    elif written.endswith((".jinja", ".j2")):
        model.carry_template_file(draft, config, key, written)
    elif key == "chat_template":
        model.carry_named_template(draft, config, key, written)
    else:
        draft.lose(config, key, "the model's own template is used. See model.chat_template.")


def _templated_chats(draft: Draft, config: Config, adds_bos: bool) -> None:
    """Has all rows go in the config's own template, and keeps BOS from them where its run had none."""
    draft.settings.pop("data.format", None)
    options = config.section("dataset_kwargs")
    if not options.switch("add_special_tokens", default=adds_bos):
        draft.set("data.add_special_tokens", False, "a chat has only its template's tokens; auto would add BOS")
    draft.lose_unread(options, neutral={"append_concat_token": False, "skip_prepare_dataset": False})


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
    if draft.objective in ("dpo", "orpo"):
        draft.set("data.max_prompt_length", config.get("max_prompt_length", Count))


def _loss_targets(draft: Draft, config: Config, columns: list[str] | None) -> None:
    """Puts the loss on the tokens that TRL trains on, which depend on the rows' columns."""
    text_column = config.text(config.first_written("dataset_text_field", "text_column"), "text")
    assistant_only = config.switch("assistant_only_loss")
    completion_only = config.get("completion_only_loss", bool)
    if assistant_only:
        return
    if columns is None:
        _loss_targets_of_unseen_rows(draft, config, text_column, completion_only)
    elif "prompt" in columns and "completion" in columns:
        _name_columns(draft, {"prompt": "prompt", "completion": "completion"})
        if completion_only is False:
            draft.set("data.loss_on", "all")
    elif "messages" in columns or "conversations" in columns:
        draft.set("data.loss_on", "all", _PROMPTS_TOO)
    elif text_column in columns or not draft.given_data:
        _name_columns(draft, {"text": text_column})


def _name_columns(draft: Draft, columns: dict[str, str]) -> None:
    if not (draft.given_data and draft.given_data.columns):
        draft.set("data.columns", columns)


def _loss_targets_of_unseen_rows(draft: Draft, config: Config, text_column: str, completion_only: bool | None) -> None:
    if completion_only:
        return
    if text_column != "text" and not draft.given_data:
        draft.set("data.columns", {"text": text_column})
    elif completion_only is False:
        draft.set("data.loss_on", "all", _PROMPTS_TOO)
    else:
        draft.lose(
            config,
            "assistant_only_loss",
            "the data is not here to look at. If its rows are `messages`, TRL trained on every turn: set loss_on: all.",
        )


def carry_packing(draft: Draft, config: Config, default_strategy: str) -> None:
    length = draft.settings["data.max_length"]
    if length == "auto":
        raise config.error("packing", "needs a max_length. Add it.")
    strategy = config.text("packing_strategy", default_strategy)
    if strategy == "ffd":  # its name in older releases
        strategy = "bfd"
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
