"""Loads the base model, and puts adapters on it."""

import importlib.util
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, BitsAndBytesConfig, set_seed
from transformers.pytorch_utils import Conv1D

from sweeper.errors import RunError
from sweeper.spec.settings import Model, Train, names_or_pattern, target_patterns
from sweeper.spec.trial import TrialSettings
from sweeper.training import compat
from sweeper.training.sharding import gathered
from sweeper.training.speed.attention import take_over_sdpa

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def load_base(trial: TrialSettings, path: Path, rows: list[int], device: torch.device, spread: bool = False) -> Any:
    """The embeddings grow to hold the tokens `rows`. With `spread`, the layers are laid over all visible GPUs."""
    settings, strategy, dtype = trial.model, trial.strategy, DTYPES[trial.base_dtype]
    config = AutoConfig.from_pretrained(path, trust_remote_code=settings.trust_remote_code)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    if settings.quantization != "none":
        options["quantization_config"] = _quantization(settings, dtype, strategy.shards_weights)
    if not strategy.shards_weights or (strategy.is_fsdp and settings.quantization != "none"):
        options["device_map"] = "auto" if spread and device.type == "cuda" else {"": device}
    kind = getattr(transformers, f"AutoModelFor{trial.train.objective.heads[config.is_encoder_decoder]}")
    take_over_sdpa()
    set_seed(trial.study_seed)
    model = kind.from_pretrained(path, attn_implementation=_attention(settings, config, kind, device), **options)
    compat.forbid_repacking(model)
    if max(rows, default=0) >= model.config.get_text_config().vocab_size:
        _grow_embeddings(model, max(rows) + 1, partitioned=strategy.zero_stage == 3)
    model.name_or_path = model.config.name_or_path = settings.name
    return model


def _quantization(settings: Model, dtype: torch.dtype, sharded: bool) -> BitsAndBytesConfig:
    if settings.quantization == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=settings.quantization,
        bnb_4bit_use_double_quant=settings.double_quant,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype if sharded else torch.uint8,  # only floating-point tensors can be sharded
    )


def _attention(settings: Model, config: Any, kind: Any, device: torch.device) -> str | None:
    flash_runs = device.type == "cuda" and settings.dtype != "fp32" and importlib.util.find_spec("flash_attn")
    if settings.attention == "flash_attention_2" and not flash_runs:
        raise RunError("flash_attention_2 needs a GPU, 16 bits and the flash-attn package. Set model.attention: auto.")
    if settings.attention != "auto":
        return settings.attention
    if device.type == "cpu" and settings.dtype == "bf16" and config.is_encoder_decoder:
        return "eager"  # their position biases would reach PyTorch's slow bf16 kernel
    supported = compat.supports_flash_attention(kind, config)
    return "flash_attention_2" if flash_runs and supported and torch.cuda.get_device_capability()[0] >= 8 else None


def _grow_embeddings(model: Any, size: int, partitioned: bool) -> None:
    """New rows start at the mean of the old ones: no randomness, so every strategy starts alike."""
    old = model.config.get_text_config().vocab_size
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        with gathered([layer.weight], partitioned), torch.no_grad():
            layer.weight[old:] = layer.weight[:old].float().mean(0)


def add_adapters(base: Any, trial: TrialSettings, rows: list[int], commit: str | None) -> Any:
    train = trial.train
    config = LoraConfig(
        task_type=train.objective.peft_tasks[base.config.is_encoder_decoder],
        revision=commit,
        r=train.lora_r,
        lora_alpha=train.alpha,
        lora_dropout=train.lora_dropout,
        target_modules=names_or_pattern(train.target_modules),
        use_rslora=train.use_rslora,
        use_dora=train.use_dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.modules()),
        trainable_token_indices=_token_rows(base, rows, train),
    )
    if trial.strategy.zero_stage == 3:
        compat.read_token_rows_with(_gathered_rows)
    set_seed(trial.seed)
    return get_peft_model(base, config, autocast_adapter_dtype=trial.trained_dtype == "fp32")


def _gathered_rows(weight: Any, rows: list[int]) -> torch.Tensor:
    with gathered([weight], partitioned=True):
        return weight[rows].clone()


def _token_rows(base: Any, ids: list[int], train: Train) -> dict[str, list[int]] | None:
    """Only these tokens' rows train: in the output layer too, unless it shares the input's.

    PEFT cannot do that in a layer that has an adapter, which then learns the tokens by itself.
    """
    if not ids:
        return None
    embeddings, head = base.get_input_embeddings(), base.get_output_embeddings()
    wanted = names_or_pattern(train.target_modules)
    names = {layer: name for name, layer in base.named_modules() if layer in (embeddings, head)}
    patterns = target_patterns(wanted).values() if wanted != "all-linear" else ()
    free = [layer for layer, name in names.items() if not any(re.fullmatch(pattern, name) for pattern in patterns)]
    if head.weight is embeddings.weight and embeddings in free:
        free = [embeddings] if head in free else []
    return {names[layer]: ids for layer in free} or None
