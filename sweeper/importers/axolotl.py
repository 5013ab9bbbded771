"""Converts an Axolotl config.

Its defaults are those of 0.19.0's `utils/schemas/`, `utils/data/` and `core/builders/`.
"""

from dataclasses import dataclass
from functools import partial

from sweeper.importers import axolotl_datasets
from sweeper.importers.config import Config, NonNegative, Share
from sweeper.importers.draft import Draft
from sweeper.importers.shared import datasets, keys, model, packing, sharding, sources, training
from sweeper.spec.values import Count, Positive

# What each of these keys turns on, which sweeper cannot train.
_REFUSED = {
    "process_reward_model": "a process reward model", "unfrozen_parameters": "a partly frozen model",
    "relora": "ReLoRA", "relora_steps": "ReLoRA", "lisa_n_layers": "LISA", "qat": "quantisation-aware training",
    "kd_trainer": "distillation", "processor_type": "images or audio", "is_multimodal": "images or audio",
    "reinit_weights": "a model with new weights", "peft_layer_replication": "repeated layers",
    "diffusion": "a diffusion model",
}  # fmt: skip
# Keys that change no weights.
_HARMLESS = rf"""{keys.HARMLESS}
    | strict | (model|tokenizer)_type | type_of_model | is_\w+_derived_model | tokenizer_use_fast
    | dataset_(prepared_path|processes|keep_in_memory) | push_dataset_to_hub | (evals|saves)_per_epoch | gc_steps
    | eval_(table_size|max_new_tokens|table_max_new_tokens|sample_packing|causal_lm_metrics) | do_\w+_eval | bench_.*
    | (flash|sdp|xformers|flex|sage)_attention | (flash|flex)_attn_.* | unsloth_.* | lora_\w+_kernel | tiled_mlp.*
    | cut_cross_entropy | chunked_cross_entropy.* | pad_to_sequence_len | batch_flattening | sample_packing_.*
    | multipack_real_batches
    | loss_watchdog_.* | auto_resume_from_checkpoints | device(_map)? | world_size | max_memory | gpu_memory_limit
    | lora_on_cpu | lora_fan_in_fan_out | qlora_sharded_model_loading | gradio_.* | dp_(shard|replicate)_size
    | heads_k_stride | ring_attn_func | shuffle_(before_merging|merged)_datasets
"""
# Keys that change nothing while they are off.
_OFF = (
    "gptq", "s2_attention", "fp8", "lr_quadratic_warmup", "curriculum_sampling", "dataset_exact_deduplication",
    "resize_token_embeddings_to_32x", "dpo_use_weighting", "merge_lora", *_REFUSED,
)  # fmt: skip
_NEUTRAL = keys.NEUTRAL | dict.fromkeys(_OFF, False) | {"num_labels": 1, "dpo_label_smoothing": 0}
_TOO_LONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}
# Under these, a micro-batch is packed as one long sequence.
_FLAT_ATTENTION = ("flash", "flex", "xformers", "sage")


def convert(draft: Draft, config: Config) -> None:
    config.refuse(_REFUSED)
    _objective(draft, config)
    _adapters(draft, config)
    _model(draft, config)
    _hyperparameters(draft, config)
    _data(draft, config)
    if config.switch("sample_packing") and draft.objective == "sft":
        _packing(draft, config)
    _warmup(draft, config)
    _note_ignored_keys(draft, config)
    if not draft.given_data:
        _note_ignored_dataset_keys(draft, config)
    sharding.carry_sharding(draft, config)
    for plugin in config.names("plugins"):
        if "liger" not in plugin and "cut_cross_entropy" not in plugin:
            draft.lose(config, "plugins", f"{plugin} is not run.")
    draft.lose_unread(config, _HARMLESS, _NEUTRAL)


def _objective(draft: Draft, config: Config) -> None:
    trainer = "sft"
    if config.raw("rl"):
        trainer = config.text("rl", trainer)
    elif config.switch("reward_model"):
        trainer = "reward"
    if trainer == "grpo":
        raise config.error("rl", "is grpo, which is converted only from TRL's configs. Use init --objective grpo.")
    if trainer not in ("sft", "dpo", "ipo", "orpo", "reward"):
        raise config.cannot_train("rl", trainer, "It has dpo, ipo and orpo.")
    objective = trainer
    default_loss = "sigmoid"
    if trainer == "ipo":
        objective = "dpo"
        default_loss = "ipo"
    draft.set("train.objective", objective)
    if objective in ("dpo", "orpo"):
        _beta(draft, config)
    if objective == "dpo":
        losses = config.names("dpo_loss_type") or [default_loss]
        if losses not in (["sigmoid"], ["ipo"]):
            raise config.cannot_train("dpo_loss_type", " with ".join(losses), "It has sigmoid and ipo.")
        draft.set("train.dpo_loss", losses[0])


def _beta(draft: Draft, config: Config) -> None:
    trl = config.section("trl")
    top_level_beta = config.get(config.first_written("rl_beta", "dpo_beta", "orpo_alpha"), Positive, 0.1)
    draft.set("train.beta", trl.get("beta", Positive, top_level_beta))
    draft.lose_unread(trl)


def _adapters(draft: Draft, config: Config) -> None:
    adapter = config.text("adapter")
    if adapter is None:
        draft.set("train.method", "full")
        config.skip_prefixed("lora_", "peft_")
        return
    if adapter not in ("lora", "qlora"):
        raise config.cannot_train("adapter", adapter, "It has lora, qlora and full tuning.")
    draft.set("train.method", "lora")
    for key in ("lora_r", "lora_alpha"):
        config.required(key, "Axolotl has no default")
    draft.set("train.lora_r", config.get("lora_r", Count))
    draft.set("train.lora_alpha", config.get("lora_alpha", Positive))
    model.carry_dropout(draft, config, default=0.0, is_turned_off=draft.objective != "sft")
    _target_modules(draft, config)
    draft.set("train.modules_to_save", config.names("lora_modules_to_save"))
    draft.set_if_on("train.use_rslora", config.switch("peft_use_rslora"))
    draft.set_if_on("train.use_dora", config.switch("peft_use_dora"))
    if earlier := config.text("lora_model_dir"):
        model.carry_earlier_adapter(draft, config, "lora_model_dir", earlier, is_frozen=False)


def _target_modules(draft: Draft, config: Config) -> None:
    targets = config.names("lora_target_modules")
    if config.switch("lora_target_linear"):
        left_out = [name for name in targets if "embed" in name or name == "lm_head"]
        if left_out:
            draft.lose(config, "lora_target_modules", f"all-linear leaves out {' and '.join(left_out)}.")
        targets = ["all-linear"]
    model.carry_target_modules(draft, config, "lora_target_modules", targets)


def _model(draft: Draft, config: Config) -> None:
    model.carry_model(draft, config, "base_model", config.first_written("revision_of_model", "model_revision"))
    for key in ("base_model_config", "tokenizer_config"):
        if config.text(key) not in (None, config.text("base_model")):
            draft.lose(config, key, "the model's own is used.")
    _quantization(draft, config)
    draft.set("model.dtype", _dtype(config))
    is_switched_to_eager = config.switch("eager_attention")
    attention = config.text("attn_implementation")
    if is_switched_to_eager or attention == "eager":
        draft.set("model.attention", "eager")
    special = config.section("special_tokens")
    draft.set("model.added_tokens", [*config.names("tokens"), *special.names("additional_special_tokens")])
    for key in special.unread(harmless="pad_token", neutral={}):
        draft.lose(special, key, "the tokenizer keeps its own. An answer in a chat ends as its template says.")


def _quantization(draft: Draft, config: Config) -> None:
    in_4bit = config.switch("load_in_4bit")
    in_8bit = config.switch("load_in_8bit")
    if in_4bit or config.text("adapter") == "qlora":
        options = config.section("bnb_config_kwargs")
        kind = options.text("bnb_4bit_quant_type", "nf4")
        double_quant = options.switch("bnb_4bit_use_double_quant", True)
        model.carry_quantization(draft, config, "load_in_4bit", kind, double_quant)
        draft.lose_unread(options, harmless=r"llm_int8_.*|bnb_4bit_quant_storage")
    else:
        model.carry_quantization(draft, config, "load_in_8bit", "int8" if in_8bit else "none")


def _dtype(config: Config) -> str | None:
    """Returns the precision, or None for `auto`."""
    bf16 = _bf16(config)
    fp16 = config.any_switch("fp16", "float16")
    fp32 = config.switch("float32")
    if config.switch("bfloat16") or bf16:
        return "bf16"
    if fp16:
        return "fp16"
    if fp32:
        return "fp32"
    if bf16 is None:
        return None
    if config.switch("load_in_8bit"):
        return "fp16"
    return "fp32"


def _bf16(config: Config) -> bool | None:
    """Returns None for `auto`, which `bf16` is only if it is left out or says so. Left empty, it is off."""
    if "bf16" not in config.values or config.raw("bf16") == "auto":
        return None
    return config.raw("bf16") == "full" or config.switch("bf16")


def _hyperparameters(draft: Draft, config: Config) -> None:
    config.required("learning_rate", "Axolotl has no default")
    draft.set("train.learning_rate", config.get("learning_rate", Positive))
    per_device = config.get("micro_batch_size", Count, 1)
    implied_accumulation = max(1, config.get("batch_size", Count, 1) // per_device)
    accumulation = config.get("gradient_accumulation_steps", Count, implied_accumulation)
    context_parallel = config.get(config.first_written("context_parallel_size", "sequence_parallel_degree"), Count, 1)
    tensor_parallel = config.get("tensor_parallel_size", Count, 1)
    training.set_batch_size(draft, per_device, accumulation, gpus_per_replica=context_parallel * tensor_parallel)
    training.carry_duration(draft, config, epochs_key="num_epochs", default_epochs=1.0)
    training.carry_optimizer(
        draft, config, optimizer_key="optimizer", schedule_key="lr_scheduler", default_schedule="cosine"
    )


def _data(draft: Draft, config: Config) -> None:
    _max_length(draft, config)
    if config.switch("train_on_inputs") and draft.objective == "sft":
        draft.set("data.loss_on", "all")
    if draft.given_data:
        datasets.carry_given_data(draft, config, ("datasets", "test_datasets", "pretraining_dataset"))
        chats = [config]  # It has the template for any chats among those rows.
    else:
        chats = _datasets(draft, config)
    datasets.carry_held_out(draft, config, "val_set_size")
    if chats:
        _chat_template(draft, config, chats)
    config.skip("chat_template", "chat_template_jinja", "chat_template_kwargs", "default_system_message")


def _datasets(draft: Draft, config: Config) -> list[Config]:
    """Carries over the datasets, and returns the entries of those that are trained on as chats."""
    if config.has("pretraining_dataset"):
        fix = "Put a slice of it under datasets, with type: completion."
        raise config.cannot_train("pretraining_dataset", "a streamed corpus", fix)
    train_entries = config.sections("datasets")
    test_entries = config.sections("test_datasets")
    if not train_entries:
        raise config.error("datasets", "is missing. Add it: a list of the datasets to train on. Or give --data.")
    train = [axolotl_datasets.read(draft, entry, is_eval=False) for entry in train_entries]
    evaluation = [axolotl_datasets.read(draft, entry, is_eval=True) for entry in test_entries]
    datasets.carry_datasets(draft, train, evaluation)
    return [entry for entry in train_entries if axolotl_datasets.is_chat(entry)]


def _max_length(draft: Draft, config: Config) -> None:
    strategy = config.text("excess_length_strategy", "drop")
    if strategy not in _TOO_LONG:
        raise config.error("excess_length_strategy", f"must be one of {', '.join(_TOO_LONG)}.")
    draft.set("data.max_length", config.get("sequence_len", datasets.MaxLength, 512))
    draft.set("data.too_long", _TOO_LONG[strategy])


@dataclass(frozen=True)
class _Template:
    """A dataset's chat template, and the key that gives it."""

    config: Config
    key: str
    written: str | None  # a name, a file or Jinja


def _chat_template(draft: Draft, config: Config, chats: list[Config]) -> None:
    first, *others = [_template_of(entry, config) for entry in chats]
    for other in others:
        if other.written != first.written:
            draft.lose(other.config, other.key, "a study has one chat template, which is the first dataset's.")
    _carry_template(draft, first)
    draft.set("model.chat_template_args", config.section("chat_template_kwargs").values)
    draft.set("data.system", config.text("default_system_message"))


def _template_of(entry: Config, config: Config) -> _Template:
    family = entry.text("type", "").partition(".")[0]
    if family in ("chatml", "llama3"):
        return _Template(entry, "type", family)
    # When Axolotl reads a dataset, the tokenizer's default is the template that the config names at its top.
    owner = config
    if entry.text("chat_template") not in (None, "tokenizer_default") or _has_only_jinja(entry):
        owner = entry
    key = "chat_template"
    if owner.text("chat_template") in (None, "jinja"):
        key = "chat_template_jinja"
    return _Template(owner, key, owner.text(key))


def _has_only_jinja(entry: Config) -> bool:
    return entry.has("chat_template_jinja") and not entry.has("chat_template")


def _carry_template(draft: Draft, template: _Template) -> None:
    written = template.written
    if written is None:
        return
    if template.key == "chat_template_jinja":
        if "{" in written:
            draft.set("model.chat_template", written)
        else:
            model.carry_template_file(draft, template.config, template.key, written)
    elif written.startswith("tokenizer_default_fallback_"):
        draft.assume(f"{template.config.label(template.key)}: the model is taken to have a chat template of its own.")
    elif written != "tokenizer_default":
        model.carry_named_template(draft, template.config, template.key, written)


def _packing(draft: Draft, config: Config) -> None:
    attention = config.text("attn_implementation", "")
    can_flatten = any(kind in attention or config.switch(f"{kind}_attention") for kind in _FLAT_ATTENTION)
    joined_sequences = 1
    if not config.switch("multipack_real_batches", default=not can_flatten):
        joined_sequences = config.get("micro_batch_size", Count, 1)
    capacity = joined_sequences * draft.settings["data.max_length"]
    packer: packing.Packer
    if config.switch("sample_packing_sequentially"):
        packer = partial(packing.shuffled_next_fit, capacity=capacity)
    else:
        packer = partial(
            packing.shuffled_first_fit,
            capacity=capacity,
            group_size=config.get("sample_packing_group_size", Count, 100_000),
            bin_size=config.get("sample_packing_bin_size", Count, 200),
        )
    packing.carry_packing(draft, config, "sample_packing", lambda lengths: packer(lengths) / joined_sequences)


def _warmup(draft: Draft, config: Config) -> None:
    """Sets the warm-up as Axolotl counts it: it rounds a share down to whole steps, and makes two steps of one."""
    total = draft.steps()
    ratio = config.get("warmup_ratio", Share, 0.03)
    if config.has("warmup_steps"):
        steps = config.get("warmup_steps", NonNegative)
        training.carry_warmup_steps(draft, config, 2 if steps == 1 else steps)
    elif total is not None:
        # It takes the share of the epochs' steps, even where max_steps makes the run longer.
        steps_in_epochs = draft.steps_in(config.get("num_epochs", Positive, 1.0)) or total
        steps = int(ratio * min(steps_in_epochs, total))
        if not config.has("warmup_ratio"):
            steps = min(steps, 100)
        training.set_warmup_steps(draft, 2 if steps == 1 else steps, total)
    elif config.has("warmup_ratio"):
        draft.set("train.warmup_ratio", ratio)
    else:
        draft.set("train.warmup_ratio", ratio, "Axolotl's default, which also stops at 100 steps")


def _note_ignored_keys(draft: Draft, config: Config) -> None:
    """Says which keys are carried over as they are written, although Axolotl 0.19 does nothing with them."""
    if config.has("batch_size") and "gradient_accumulation_steps" not in config.values:
        _note_ignored(draft, config, "batch_size", "ignores it in a step, and accumulates nothing")
    if config.switch("load_in_4bit") and config.text("adapter") == "lora":
        _note_ignored(draft, config, "load_in_4bit", "ignores it unless the adapter is qlora")
    if config.switch("float32") and config.values.get("bf16", "auto") == "auto":
        _note_ignored(draft, config, "float32", "ignores it unless bf16 is false")
    if "data.system" in draft.settings:
        _note_ignored(draft, config, "default_system_message", "ignores it")


def _note_ignored_dataset_keys(draft: Draft, config: Config) -> None:
    for entry in config.sections("datasets"):
        if entry.raw("type") == "chat_template" and _has_only_jinja(entry):
            _note_ignored(draft, entry, "chat_template_jinja", "ignores it without chat_template: jinja")
        is_sliced = "[" in entry.text("split", "train")
        if is_sliced and not entry.has("data_files") and sources.is_saved(config.path(entry.text("path", ""))):
            _note_ignored(draft, entry, "split", "ignores it for a saved dataset")


def _note_ignored(draft: Draft, config: Config, key: str, what_axolotl_does: str) -> None:
    draft.assume(f"{config.label(key)} is taken at its word, although Axolotl 0.19 {what_axolotl_does}.")
