"""A LLaMA-Factory config. Its defaults are those of 0.9.5's `hparams/` and `data/`, and otherwise transformers'."""

from functools import partial

from sweeper.importers import dataset_info, datasets, packing, training
from sweeper.importers.config import Config
from sweeper.importers.conversion import Conversion
from sweeper.importers.sharding import carry_sharding
from sweeper.spec.values import Count, Positive

_STAGES = {"pt": "sft", "sft": "sft", "dpo": "dpo", "rm": "reward"}
_REFUSED = {
    "use_galore": "GaLore", "use_apollo": "APOLLO", "use_badam": "BAdam", "use_llama_pro": "LLaMA Pro",
    "pissa_init": "PiSSA", "use_dft_loss": "the DFT loss", "use_asft_loss": "the ASFT loss",
    "use_eaft_loss": "the EAFT loss", "train_from_scratch": "a model with new weights",
    "mixture_of_depths": "a mixture of depths",
}  # fmt: skip
_HARMLESS = rf"""{training.HARMLESS}
    | overwrite_cache | preprocessing_.* | plot_loss | print_param_status | tokenized_path | data_shared_file_system
    | use_(unsloth|unsloth_gc|reentrant_gc|fast_tokenizer|kv_cache|v1_kernels) | enable_liger_kernel
    | disable_gradient_checkpointing | offload_folder | quantization_device_map | (export|infer|vllm|sglang)_.*
    | compute_accuracy | predict_with_generate | eval_(num_beams|on_each_dataset) | resources_per_worker
    | placement_strategy | do_sample | temperature | top_[pk] | max_new_tokens
    | (galore|apollo|badam|pissa|freeze|oft|kto|ppo)_.* | simpo_gamma | (image|video)_.* | media_dir | buffer_size
"""
_OFF = (
    "mask_history", "shift_attn", "upcast_layernorm", "upcast_lmhead_output", "use_adam_mini", "use_muon",
    "disable_shuffling", "split_special_tokens", "fp8", "pref_ftx", "pref_bco_weight", "dpo_label_smoothing", *_REFUSED,
)  # fmt: skip
_NEUTRAL = training.NEUTRAL | dict.fromkeys(_OFF, False) | {"mix_strategy": "concat", "ignore_pad_token_for_loss": True}


def convert(out: Conversion, config: Config) -> None:
    config.refuse(_REFUSED)
    _objective(out, config)
    _adapters(out, config)
    _model(out, config)
    training.carry_trainer_arguments(out, config, 5e-5)
    _data(out, config)
    _packing(out, config)
    training.carry_warmup(out, config)
    carry_sharding(out, config)
    out.lose_the_rest(config, _HARMLESS, _NEUTRAL)


def _objective(out: Conversion, config: Config) -> None:
    if (stage := config.text("stage", "sft")) not in _STAGES:
        raise config.cannot_train("stage", stage, f"It has {', '.join(_STAGES)}.")
    loss, beta = config.text("pref_loss", "sigmoid"), config.get("pref_beta", Positive, 0.1)
    out.set("train.objective", "orpo" if (stage, loss) == ("dpo", "orpo") else _STAGES[stage])
    if stage != "dpo":
        return
    if loss not in ("sigmoid", "ipo", "orpo"):
        raise config.cannot_train("pref_loss", loss, "It has sigmoid, ipo and orpo.")
    out.set("train.beta", beta)
    if loss == "orpo":
        out.lose(config, "pref_loss", "sweeper's ORPO is TRL's, whose likelihood term covers the prompt too.")
    else:
        out.set("train.dpo_loss", loss)


def _adapters(out: Conversion, config: Config) -> None:
    if (kind := config.text("finetuning_type", "lora")) not in ("lora", "full"):
        raise config.cannot_train("finetuning_type", kind, "It has lora and full.")
    out.set("train.method", kind)
    earlier, is_frozen = config.names("adapter_name_or_path", commas=True), config.switch("create_new_adapter")
    if len(earlier) > 1:
        raise config.cannot_train("adapter_name_or_path", "several adapters", "Merge all but the last into the model.")
    if earlier:
        training.carry_adapter(out, config, "adapter_name_or_path", earlier[0], is_frozen)
    if kind == "full":
        config.skip("additional_target", "use_rslora", "use_dora", *(n for n in config.values if n.startswith("lora_")))
        return
    out.set("train.lora_r", rank := config.get("lora_rank", Count, 8))
    out.set("train.lora_alpha", config.get("lora_alpha", Positive, 2 * rank))
    training.carry_dropout(out, config, 0.0, is_turned_off=out.objective in ("dpo", "orpo"))
    targets = config.names("lora_target", commas=True)
    training.carry_targets(out, config, "lora_target", "all-linear" if targets in ([], ["all"]) else targets)
    out.set("train.modules_to_save", config.names("additional_target", commas=True))
    for name in ("use_rslora", "use_dora"):
        out.set(f"train.{name}", config.switch(name) or None)


def _model(out: Conversion, config: Config) -> None:
    training.carry_model(out, config, "model_name_or_path", "model_revision")
    # Its web interface writes none.
    bits = None if config.text("quantization_bit") == "none" else config.get("quantization_bit", Count)
    method, kind = config.text("quantization_method", "bnb"), config.text("quantization_type", "nf4")
    if bits and method not in ("bnb", "bitsandbytes"):
        raise config.cannot_train("quantization_method", f"quantisation by {method}", "Use bnb.")
    kind = {None: "none", 4: kind, 8: "int8"}.get(bits, f"{bits} bits")
    training.carry_quantization(out, config, "quantization_bit", kind, config.switch("double_quantization", True))
    bf16, fp16 = config.switch("bf16") | config.switch("pure_bf16"), config.switch("fp16")
    out.set("model.dtype", "bf16" if bf16 else "fp16" if fp16 else None)
    out.set("model.attention", "eager" if config.text("flash_attn") == "disabled" else None)
    tokens = [token for name in ("add_tokens", "add_special_tokens") for token in config.names(name, commas=True)]
    out.set("model.added_tokens", tokens)
    if config.switch("resize_vocab") and not tokens:
        out.lose(config, "resize_vocab", "embeddings are added and trained only for model.added_tokens.")


def _data(out: Conversion, config: Config) -> None:
    is_text = config.text("stage") == "pt"
    datasets.carry_length(out, config.get("cutoff_len", training.Length, 2048))
    datasets.carry_datasets(out, *dataset_info.read(out, config, is_text))
    datasets.carry_held_out(out, config, "val_size")
    if is_text:
        config.skip("template", "default_system", "enable_thinking", "train_on_prompt")
        return
    if config.switch("train_on_prompt") and out.objective == "sft":
        out.set("data.loss_on", "all")
    if template := config.text("template"):
        training.carry_template(out, config, "template", template)
    if config.has("enable_thinking"):
        out.set("model.chat_template_args", {"enable_thinking": config.switch("enable_thinking")})
    out.set("data.system", config.text("default_system"))


def _packing(out: Conversion, config: Config) -> None:
    """Only `pt` and `sft` pack, and `pt` does so by default."""
    is_text = config.text("stage") == "pt"
    is_asked_for = config.switch("packing") | config.switch("neat_packing")
    if is_asked_for:
        out.set("data.max_length", out.settings["data.max_length"] - 1, "one less than cutoff_len, as with packing")
    length = out.settings["data.max_length"]
    name = "neat_packing" if config.switch("neat_packing") else "packing"
    if is_text and (is_asked_for or not config.has("packing")):
        out.set("data.too_long", "split")
        packing.carry_packing(out, config, name, partial(packing.end_to_end, capacity=length))
    elif is_asked_for and out.objective == "sft":
        group = config.get("preprocessing_batch_size", Count, 1000)
        packing.carry_packing(out, config, name, partial(packing.first_fit_decreasing, capacity=length, group=group))
