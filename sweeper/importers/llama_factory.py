"""Converts a LLaMA-Factory config. Its defaults are those of 0.9.5's `hparams/` and `data/`, or else transformers'."""

from functools import partial

from sweeper.importers import llama_factory_datasets
from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.importers.shared import datasets, keys, model, packing, sharding, training
from sweeper.spec.values import Count, Positive

_STAGES = {"pt": "sft", "sft": "sft", "dpo": "dpo", "rm": "reward"}
# What each of these keys turns on, which sweeper cannot train.
_REFUSED = {
    "use_galore": "GaLore", "use_apollo": "APOLLO", "use_badam": "BAdam", "use_llama_pro": "LLaMA Pro",
    "pissa_init": "PiSSA", "use_dft_loss": "the DFT loss", "use_asft_loss": "the ASFT loss",
    "use_eaft_loss": "the EAFT loss", "train_from_scratch": "a model with new weights",
    "mixture_of_depths": "a mixture of depths",
}  # fmt: skip
# Keys that change no weights.
_HARMLESS = rf"""{keys.HARMLESS}
    | overwrite_cache | preprocessing_.* | plot_loss | print_param_status | tokenized_path | data_shared_file_system
    | use_(unsloth|unsloth_gc|reentrant_gc|fast_tokenizer|kv_cache|v1_kernels) | enable_liger_kernel
    | disable_gradient_checkpointing | offload_folder | quantization_device_map | (export|infer|vllm|sglang)_.*
    | compute_accuracy | predict_with_generate | eval_(num_beams|on_each_dataset) | resources_per_worker
    | placement_strategy | do_sample | temperature | top_[pk] | max_new_tokens
    | (galore|apollo|badam|pissa|freeze|oft|kto|ppo)_.* | simpo_gamma | (image|video)_.* | media_dir | buffer_size
"""
# Keys that change nothing while they are off.
_OFF = (
    "mask_history", "shift_attn", "upcast_layernorm", "upcast_lmhead_output", "use_adam_mini", "use_muon",
    "disable_shuffling", "split_special_tokens", "fp8", "pref_ftx", "pref_bco_weight", "dpo_label_smoothing", *_REFUSED,
)  # fmt: skip
_NEUTRAL = keys.NEUTRAL | dict.fromkeys(_OFF, False) | {"mix_strategy": "concat", "ignore_pad_token_for_loss": True}


def convert(draft: Draft, config: Config) -> None:
    config.refuse(_REFUSED)
    _objective(draft, config)
    _adapters(draft, config)
    _model(draft, config)
    training.carry_trainer_arguments(draft, config, default_learning_rate=5e-5)
    _data(draft, config)
    _packing(draft, config)
    training.carry_warmup(draft, config)
    sharding.carry_sharding(draft, config)
    draft.lose_unread(config, _HARMLESS, _NEUTRAL)


def _objective(draft: Draft, config: Config) -> None:
    stage = config.text("stage", "sft")
    if stage not in _STAGES:
        raise config.cannot_train("stage", stage, f"It has {', '.join(_STAGES)}.")
    draft.set("train.objective", _STAGES[stage])
    # Every stage reads these two, so that they are not reported as lost.
    loss = config.text("pref_loss", "sigmoid")
    beta = config.get("pref_beta", Positive, 0.1)
    if stage != "dpo":
        return
    if loss not in ("sigmoid", "ipo", "orpo"):
        raise config.cannot_train("pref_loss", loss, "It has sigmoid, ipo and orpo.")
    draft.set("train.beta", beta)
    if loss == "orpo":
        draft.set("train.objective", "orpo")
        draft.lose(config, "pref_loss", "sweeper's ORPO is TRL's, whose likelihood term covers the prompt too.")
    else:
        draft.set("train.dpo_loss", loss)


def _adapters(draft: Draft, config: Config) -> None:
    method = config.text("finetuning_type", "lora")
    if method not in ("lora", "full"):
        raise config.cannot_train("finetuning_type", method, "It has lora and full.")
    draft.set("train.method", method)
    _earlier_adapter(draft, config)
    if method == "full":
        config.skip("additional_target", "use_rslora", "use_dora")
        config.skip_prefixed("lora_")
        return
    rank = config.get("lora_rank", Count, 8)
    draft.set("train.lora_r", rank)
    draft.set("train.lora_alpha", config.get("lora_alpha", Positive, 2 * rank))
    model.carry_dropout(draft, config, default=0.0, is_turned_off=draft.objective in ("dpo", "orpo"))
    targets = config.names("lora_target", commas=True)
    if targets in ([], ["all"]):
        targets = ["all-linear"]
    model.carry_target_modules(draft, config, "lora_target", targets)
    draft.set("train.modules_to_save", config.names("additional_target", commas=True))
    draft.set_if_on("train.use_rslora", config.switch("use_rslora"))
    draft.set_if_on("train.use_dora", config.switch("use_dora"))


def _earlier_adapter(draft: Draft, config: Config) -> None:
    adapters = config.names("adapter_name_or_path", commas=True)
    is_frozen = config.switch("create_new_adapter")
    if len(adapters) > 1:
        raise config.cannot_train("adapter_name_or_path", "several adapters", "Merge all but the last into the model.")
    if adapters:
        model.carry_earlier_adapter(draft, config, "adapter_name_or_path", adapters[0], is_frozen)


def _model(draft: Draft, config: Config) -> None:
    model.carry_model(draft, config, "model_name_or_path", "model_revision")
    _quantization(draft, config)
    bf16 = config.any_switch("bf16", "pure_bf16")
    fp16 = config.switch("fp16")
    if bf16:
        draft.set("model.dtype", "bf16")
    elif fp16:
        draft.set("model.dtype", "fp16")
    if config.text("flash_attn") == "disabled":
        draft.set("model.attention", "eager")
    tokens = config.names("add_tokens", commas=True) + config.names("add_special_tokens", commas=True)
    draft.set("model.added_tokens", tokens)
    if config.switch("resize_vocab") and not tokens:
        draft.lose(config, "resize_vocab", "embeddings are added and trained only for model.added_tokens.")


def _quantization(draft: Draft, config: Config) -> None:
    bits = None
    if config.text("quantization_bit") != "none":  # as its web interface writes it
        bits = config.get("quantization_bit", Count)
    method = config.text("quantization_method", "bnb")
    kinds_by_bits = {None: "none", 4: config.text("quantization_type", "nf4"), 8: "int8"}
    if bits and method not in ("bnb", "bitsandbytes"):
        raise config.cannot_train("quantization_method", f"quantisation by {method}", "Use bnb.")
    kind = kinds_by_bits.get(bits, f"{bits} bits")
    model.carry_quantization(draft, config, "quantization_bit", kind, config.switch("double_quantization", True))


def _data(draft: Draft, config: Config) -> None:
    is_text = config.text("stage") == "pt"
    datasets.set_truncation(draft, config.get("cutoff_len", datasets.MaxLength, 2048))
    if draft.given_data:
        datasets.carry_given_data(draft, config, ("dataset", "eval_dataset", "dataset_dir", "max_samples"))
    else:
        train, evaluation = llama_factory_datasets.read(draft, config, is_text)
        datasets.carry_datasets(draft, train, evaluation)
    datasets.carry_held_out(draft, config, "val_size")
    if is_text:
        config.skip("template", "default_system", "enable_thinking", "train_on_prompt")
        return
    if config.switch("train_on_prompt") and draft.objective == "sft":
        draft.set("data.loss_on", "all")
    if template := config.text("template"):
        model.carry_named_template(draft, config, "template", template)
    if config.has("enable_thinking"):
        draft.set("model.chat_template_args", {"enable_thinking": config.switch("enable_thinking")})
    draft.set("data.system", config.text("default_system"))


def _packing(draft: Draft, config: Config) -> None:
    """Raises the batch size if the config packs. Only the stages `pt` and `sft` do, and `pt` does so by default."""
    is_text = config.text("stage") == "pt"
    is_asked_for = config.any_switch("packing", "neat_packing")
    length = draft.settings["data.max_length"]
    if is_asked_for:
        length -= 1
        draft.set("data.max_length", length, "one less than cutoff_len, as with packing")
    key = "neat_packing" if config.switch("neat_packing") else "packing"
    if is_text and (is_asked_for or not config.has("packing")):
        draft.set("data.too_long", "split")
        packing.carry_packing(draft, config, key, partial(packing.end_to_end, capacity=length))
    elif is_asked_for and draft.objective == "sft":
        group_size = config.get("preprocessing_batch_size", Count, 1000)
        packer = partial(packing.first_fit_decreasing, capacity=length, group_size=group_size)
        packing.carry_packing(draft, config, key, packer)
