"""Loads the base model, and puts adapters on it and takes them off."""

import importlib.util
import re
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.trainable_tokens import TrainableTokensLayer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig, set_seed
from transformers.pytorch_utils import Conv1D

from sweeper.errors import RunError
from sweeper.spec.settings import Model, Spec, Train, names_or_pattern, target_patterns
from sweeper.training.sharding import gathered
from sweeper.training.speed.attention import take_over_sdpa

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def load_base(spec: Spec, path: Path, rows: list[int], device: torch.device, spread: bool = False) -> Any:
    """The embeddings grow to hold the tokens `rows`.

    With `spread`, one process lays the layers over all the GPUs that it sees.
    """
    settings, strategy = spec.built_in()[0], spec.resources.strategy
    config = AutoConfig.from_pretrained(path, trust_remote_code=settings.trust_remote_code)
    dtype = DTYPES[settings.dtype]
    # Small updates vanish in 16-bit weights, so full tuning keeps them in 32 bits. DeepSpeed keeps its own copy.
    if spec.train.method == "full" and strategy in ("ddp", "fsdp"):
        dtype = torch.float32
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    if settings.quantization != "none":
        options["quantization_config"] = _quantization(settings, dtype, sharded=strategy in ("fsdp", "zero3"))
    if strategy in ("ddp", "zero2") or (strategy == "fsdp" and settings.quantization != "none"):
        options["device_map"] = "auto" if spread and device.type == "cuda" else {"": device}
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    take_over_sdpa()
    set_seed(spec.seed)
    model = kind.from_pretrained(path, attn_implementation=_attention(settings, config, kind, device), **options)
    for module in model.modules():
        # Otherwise the first evaluation repacks the weights, and training goes on with wrong gradients.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if max(rows, default=0) >= model.config.get_text_config().vocab_size:
        _grow_embeddings(model, max(rows) + 1, partitioned=strategy == "zero3")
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
    supported = getattr(kind._model_mapping.get(type(config), None), "_supports_flash_attn", False)
    return "flash_attention_2" if flash_runs and supported and torch.cuda.get_device_capability()[0] >= 8 else None


def _grow_embeddings(model: Any, size: int, partitioned: bool) -> None:
    """New rows start at the mean of the old ones: no randomness, so every strategy starts alike."""
    old = model.config.get_text_config().vocab_size
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        with gathered([layer.weight], partitioned), torch.no_grad():
            layer.weight[old:] = layer.weight[:old].float().mean(0)


def add_adapters(base: Any, spec: Spec, train: Train, rows: list[int], commit: str | None) -> Any:
    config = LoraConfig(
        task_type="SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM",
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
    if spec.resources.strategy == "zero3":
        TrainableTokensLayer._collect_token_weights = _gathered_rows
    set_seed(spec.seed)
    return get_peft_model(base, config, autocast_adapter_dtype=adapter_dtype(spec) == torch.float32)


def _gathered_rows(layer: Any, weight: Any, rows: list[int], width: int) -> torch.Tensor:
    """PEFT's own way to read rows of a partitioned embedding works only with CUDA."""
    with gathered([weight], partitioned=True):
        return weight[rows].clone()


def adapter_dtype(spec: Spec) -> torch.dtype:
    """32 bits, except under DeepSpeed, which keeps its own 32-bit copy and wants one type throughout."""
    return DTYPES[spec.built_in()[0].dtype] if spec.resources.strategy.startswith("zero") else torch.float32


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


class Original:
    """The base model's layers as loaded, to be put back after a trial.

    PEFT's own `unload` would keep trained token rows, and the next trial would start from them.
    """

    def __init__(self, base: Any) -> None:
        self.base = base
        self.children = [(module, dict(module._modules)) for module in base.modules()]
        self.attributes = set(vars(base))
        self.hooks = [(module, dict(module._forward_hooks)) for module in base.modules()]

    def restore(self, checkpointing: bool) -> None:
        if checkpointing:
            self.base.gradient_checkpointing_disable()
        for module, children in self.children:
            module._modules.update(children)
        for module, hooks in self.hooks:
            module._forward_hooks.clear()
            module._forward_hooks.update(hooks)
        for name in set(vars(self.base)) - self.attributes:
            delattr(self.base, name)
