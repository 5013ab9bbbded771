"""An Axolotl config. Its defaults are those of 0.19.0's `utils/schemas/`, `utils/data/` and `core/builders/`."""

import math
from functools import partial

from sweeper.importers import axolotl_datasets, datasets, packing, sources, training
from sweeper.importers.config import Amount, Config, Share
from sweeper.importers.conversion import Conversion
from sweeper.importers.sharding import carry_sharding
from sweeper.spec.values import Count, Positive

_REFUSED = {
    "process_reward_model": "a process reward model", "unfrozen_parameters": "a partly frozen model",
    "relora": "ReLoRA", "relora_steps": "ReLoRA", "lisa_n_layers": "LISA", "qat": "quantisation-aware training",
    "kd_trainer": "distillation", "processor_type": "images or audio", "is_multimodal": "images or audio",
    "reinit_weights": "a model with new weights", "peft_layer_replication": "repeated layers",
    "diffusion": "a diffusion model",
}  # fmt: skip
_HARMLESS = rf"""{training.HARMLESS}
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
_OFF = (
    "gptq", "s2_attention", "fp8", "lr_quadratic_warmup", "curriculum_sampling", "dataset_exact_deduplication",
    "resize_token_embeddings_to_32x", "dpo_use_weighting", "merge_lora", *_REFUSED,
)  # fmt: skip
_NEUTRAL = training.NEUTRAL | dict.fromkeys(_OFF, False) | {"num_labels": 1, "dpo_label_smoothing": 0}
_TOO_LONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}
# Under these, a micro-batch is packed as one long sequence.
_FLAT_ATTENTION = ("flash", "flex", "xformers", "sage")


def convert(out: Conversion, config: Config) -> None:
    config.refuse(_REFUSED)
    _objective(out, config)
    _adapters(out, config)
    _model(out, config)
    _steps(out, config)
    _data(out, config)
    if config.switch("sample_packing") and out.objective == "sft":
        _packing(out, config)
    _warmup(out, config)
    _name_ignored_keys(out, config)
    carry_sharding(out, config)
    for plugin in config.names("plugins"):
        if "liger" not in plugin and "cut_cross_entropy" not in plugin:
            out.lose(config, "plugins", f"{plugin} is not run.")
    out.lose_the_rest(config, _HARMLESS, _NEUTRAL)


def _objective(out: Conversion, config: Config) -> None:
    kind = config.text("rl") if config.raw("rl") else "reward" if config.switch("reward_model") else "sft"
    if kind not in ("sft", "dpo", "ipo", "orpo", "reward"):
        raise config.cannot_train("rl", kind, "It has dpo, ipo and orpo.")
    out.set("train.objective", "dpo" if kind == "ipo" else kind)
    if out.objective in ("dpo", "orpo"):
        trl, own = config.section("trl"), config.first("rl_beta", "dpo_beta", "orpo_alpha")
        out.set("train.beta", trl.get("beta", Positive, config.get(own, Positive, 0.1)))
        out.lose_the_rest(trl)
    if out.objective == "dpo":
        losses = config.names("dpo_loss_type") or ["ipo" if kind == "ipo" else "sigmoid"]
        if losses not in (["sigmoid"], ["ipo"]):
            raise config.cannot_train("dpo_loss_type", " with ".join(losses), "It has sigmoid and ipo.")
        out.set("train.dpo_loss", losses[0])


def _adapters(out: Conversion, config: Config) -> None:
    if (kind := config.text("adapter")) not in ("", "lora", "qlora"):
        raise config.cannot_train("adapter", kind, "It has lora, qlora and full tuning.")
    out.set("train.method", "lora" if kind else "full")
    if not kind:
        config.skip(*(name for name in config.values if name.startswith(("lora_", "peft_"))))
        return
    for name in ("lora_r", "lora_alpha"):
        config.required(name, "Axolotl has no default")
    out.set("train.lora_r", config.get("lora_r", Count))
    out.set("train.lora_alpha", config.get("lora_alpha", Positive))
    training.carry_dropout(out, config, 0.0, is_turned_off=out.objective != "sft")
    targets = config.names("lora_target_modules")
    if config.switch("lora_target_linear"):
        if others := [name for name in targets if "embed" in name or name == "lm_head"]:
            out.lose(config, "lora_target_modules", f"all-linear leaves out {' and '.join(others)}.")
        targets = ["all-linear"]
    training.carry_targets(out, config, "lora_target_modules", targets)
    out.set("train.modules_to_save", config.names("lora_modules_to_save"))
    out.set("train.use_rslora", config.switch("peft_use_rslora") or None)
    out.set("train.use_dora", config.switch("peft_use_dora") or None)
    if earlier := config.text("lora_model_dir"):
        training.carry_adapter(out, config, "lora_model_dir", earlier, is_frozen=False)


def _model(out: Conversion, config: Config) -> None:
    training.carry_model(out, config, "base_model", config.first("revision_of_model", "model_revision"))
    for name in ("base_model_config", "tokenizer_config"):
        if config.text(name) not in ("", config.text("base_model")):
            out.lose(config, name, "the model's own is used.")
    in_4bit, in_8bit = config.switch("load_in_4bit"), config.switch("load_in_8bit")
    if in_4bit or config.text("adapter") == "qlora":
        options = config.section("bnb_config_kwargs")
        kind, double = options.text("bnb_4bit_quant_type", "nf4"), options.switch("bnb_4bit_use_double_quant", True)
        training.carry_quantization(out, config, "load_in_4bit", kind, double)
        out.lose_the_rest(options, r"llm_int8_.*|bnb_4bit_quant_storage")
    else:
        training.carry_quantization(out, config, "load_in_8bit", "int8" if in_8bit else "none")
    out.set("model.dtype", _dtype(config))
    is_eager = config.switch("eager_attention") | (config.text("attn_implementation") == "eager")
    out.set("model.attention", "eager" if is_eager else None)
    special = config.section("special_tokens")
    out.set("model.added_tokens", [*config.names("tokens"), *special.names("additional_special_tokens")])
    for name in special.unasked("pad_token", {}):
        out.lose(special, name, "the tokenizer keeps its own. An answer in a chat ends as its template says.")


def _dtype(config: Config) -> str | None:
    """Returns None for `auto`, which `bf16` is only if it is left out or says so. Left empty, it is off."""
    is_auto = "bf16" not in config.values or config.raw("bf16") == "auto"
    bf16 = not is_auto and (config.raw("bf16") == "full" or config.switch("bf16"))
    fp16 = config.switch("fp16") | config.switch("float16")
    fp32 = config.switch("float32")
    if config.switch("bfloat16") or bf16:
        return "bf16"
    if fp16:
        return "fp16"
    if fp32:
        return "fp32"
    if is_auto:
        return None
    return "fp16" if config.switch("load_in_8bit") else "fp32"


def _steps(out: Conversion, config: Config) -> None:
    config.required("learning_rate", "Axolotl has no default")
    out.set("train.learning_rate", config.get("learning_rate", Positive))
    per_device = config.get("micro_batch_size", Count, 1)
    accumulation = config.get("gradient_accumulation_steps", Count, config.get("batch_size", Count, 1) // per_device)
    along_sequence = config.first("context_parallel_size", "sequence_parallel_degree")
    sharing = math.prod(config.get(name, Count, 1) for name in (along_sequence, "tensor_parallel_size"))
    training.carry_batch(out, per_device, max(1, accumulation), sharing)
    training.carry_length(out, config, "num_epochs", 1.0)
    training.carry_optimizer(out, config, "optimizer", "lr_scheduler", "cosine")


def _data(out: Conversion, config: Config) -> None:
    if config.has("pretraining_dataset"):
        mend = "Put a slice of it under datasets, with type: completion."
        raise config.cannot_train("pretraining_dataset", "a streamed corpus", mend)
    train, test = (config.sections(name) for name in ("datasets", "test_datasets"))
    if not train:
        raise config.error("datasets", "is missing. Add it: a list of the datasets to train on.")
    if (too_long := config.text("excess_length_strategy", "drop")) not in _TOO_LONG:
        raise config.error("excess_length_strategy", f"must be one of {', '.join(_TOO_LONG)}.")
    out.set("data.max_length", config.get("sequence_len", training.Length, 512))
    out.set("data.too_long", _TOO_LONG[too_long])
    if config.switch("train_on_inputs") and out.objective == "sft":
        out.set("data.loss_on", "all")
    trained_on = [axolotl_datasets.read(out, entry, is_eval=False) for entry in train]
    scored_on = [axolotl_datasets.read(out, entry, is_eval=True) for entry in test]
    datasets.carry_datasets(out, trained_on, scored_on)
    datasets.carry_held_out(out, config, "val_set_size")
    chats = [each for each in train if axolotl_datasets.is_chat(each)]
    if chats:
        _chat_template(out, config, chats)
    config.skip("chat_template", "chat_template_jinja", "chat_template_kwargs", "default_system_message")


def _chat_template(out: Conversion, config: Config, chats: list[Config]) -> None:
    def choice(entry: Config) -> tuple[Config, str, str]:
        family = entry.text("type").partition(".")[0]
        if family in ("chatml", "llama3"):
            return entry, "type", family
        # By then, the tokenizer's default is the template that the config names at its top.
        names_one = entry.text("chat_template") not in ("", "tokenizer_default")
        has_jinja = entry.has("chat_template_jinja") and not entry.has("chat_template")
        owner = entry if names_one or has_jinja else config
        name = "chat_template_jinja" if owner.text("chat_template", "jinja") == "jinja" else "chat_template"
        return owner, name, owner.text(name)

    (owner, name, template), *others = map(choice, chats)
    for other, other_name, _ in (each for each in others if each[2] != template):
        out.lose(other, other_name, "a study has one chat template, which is the first dataset's.")
    if name == "chat_template_jinja" and template:
        out.set("model.chat_template", template if "{" in template else training.template_file(owner, name))
    elif template.startswith("tokenizer_default_fallback_"):
        out.assumed.append(f"{owner.label(name)}: the model is taken to have a chat template of its own.")
    elif template not in ("", "tokenizer_default"):
        training.carry_template(out, owner, name, template)
    out.set("model.chat_template_args", config.section("chat_template_kwargs").values)
    out.set("data.system", config.text("default_system_message"))


def _packing(out: Conversion, config: Config) -> None:
    attention = config.text("attn_implementation")
    can_flatten = any(kind in attention or config.switch(f"{kind}_attention") for kind in _FLAT_ATTENTION)
    joined = 1 if config.switch("multipack_real_batches", not can_flatten) else config.get("micro_batch_size", Count, 1)
    capacity = joined * out.settings["data.max_length"]
    pack: packing.Packer
    if config.switch("sample_packing_sequentially"):
        pack = partial(packing.shuffled_next_fit, capacity=capacity)
    else:
        group = config.get("sample_packing_group_size", Count, 100_000)
        most = config.get("sample_packing_bin_size", Count, 200)
        pack = partial(packing.shuffled_first_fit, capacity=capacity, group=group, most=most)
    packing.carry_packing(out, config, "sample_packing", lambda lengths: pack(lengths) / joined)


def _warmup(out: Conversion, config: Config) -> None:
    """Axolotl rounds a share down to whole steps, and makes two steps of one."""
    total = out.steps()
    ratio = config.get("warmup_ratio", Share, 0.03)
    if config.has("warmup_steps"):
        steps = config.get("warmup_steps", Amount)
        training.carry_warmup_steps(out, config, 2 if steps == 1 else steps)
    elif total is None:
        remark = "" if config.has("warmup_ratio") else "Axolotl's default, which also stops at 100 steps"
        out.set("train.warmup_ratio", ratio, remark)
    else:
        # It takes the share of the epochs' steps, even where max_steps makes the run longer.
        in_epochs = out.steps_in(config.get("num_epochs", Positive, 1.0)) or total
        steps = int(ratio * min(in_epochs, total))
        if not config.has("warmup_ratio"):
            steps = min(steps, 100)
        training.set_warmup_steps(out, 2 if steps == 1 else steps, total)


def _name_ignored_keys(out: Conversion, config: Config) -> None:
    """Says which keys are carried over as they are written, although Axolotl 0.19 does nothing with them."""

    def name(owner: Config, key: str, when: str) -> None:
        out.assumed.append(f"{owner.label(key)} is taken at its word, although Axolotl 0.19 ignores it{when}.")

    if config.has("batch_size") and "gradient_accumulation_steps" not in config.values:
        name(config, "batch_size", " in a step, and accumulates nothing")
    if config.switch("load_in_4bit") and config.text("adapter") == "lora":
        name(config, "load_in_4bit", " unless the adapter is qlora")
    if config.switch("float32") and config.values.get("bf16", "auto") == "auto":
        name(config, "float32", " unless bf16 is false")
    if "data.system" in out.settings:
        name(config, "default_system_message", "")
    for entry in config.sections("datasets"):
        is_chat = entry.raw("type") == "chat_template"
        if is_chat and entry.has("chat_template_jinja") and not entry.has("chat_template"):
            name(entry, "chat_template_jinja", " without chat_template: jinja")
        if "[" in entry.text("split") and sources.is_saved(config.path(entry.text("path"))):
            name(entry, "split", " for a saved dataset")
