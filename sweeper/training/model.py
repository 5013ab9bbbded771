"""Loads the base model."""

import importlib.util
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from bitsandbytes.nn import Linear4bit
from transformers import AutoConfig, BitsAndBytesConfig, set_seed

from sweeper.errors import RunError
from sweeper.models import architectures
from sweeper.spec.settings import Model
from sweeper.spec.trial import TrialSettings
from sweeper.training import compat, heads
from sweeper.training.kernels.attention import take_over_sdpa
from sweeper.training.ranks import Ranks
from sweeper.training.sharding import gathered

Head = Mapping[str, Any] | None  # what the prepared data says of it, for a model that scores texts
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _config_and_class(trial: TrialSettings, path: Path, head: Head) -> tuple[Any, Any]:
    config = AutoConfig.from_pretrained(path, trust_remote_code=trial.model.trust_remote_code)
    if head:
        heads.configure(config, head)
    return config, getattr(transformers, architectures.model_class(trial.task, config.to_dict()))


def build_empty(trial: TrialSettings, path: Path, head: Head = None, **options: Any) -> Any:
    """The model's layers without its weights. Call it where parameters are made on the meta device."""
    config, kind = _config_and_class(trial, path, head)
    model = kind.from_config(config, trust_remote_code=trial.model.trust_remote_code, **options)
    if trial.task.has_head:
        heads.mark(model, path)
    return model


def is_loaded_once(trial: TrialSettings) -> bool:
    """Then only rank 0 reads the weights, and FSDP sends each rank its shards. It cannot do that for 4-bit ones."""
    return trial.strategy.is_fsdp and trial.model.quantization == "none"


def load_base(
    trial: TrialSettings, path: Path, rows: list[int], ranks: Ranks, on_host: bool = False, head: Head = None
) -> Any:
    """The embeddings grow to hold the tokens `rows`."""
    settings, strategy, dtype = trial.model, trial.strategy, DTYPES[trial.base_dtype]
    device, (config, kind) = torch.device("cpu") if on_host else ranks.device, _config_and_class(trial, path, head)
    options = {"dtype": dtype, "attn_implementation": _attention(settings, config, device)}
    take_over_sdpa()
    set_seed(trial.study_seed)
    if is_loaded_once(trial) and ranks.rank > 0:
        with init_empty_weights(include_buffers=False):  # some buffers are computed, and never sent
            model = build_empty(trial, path, head, **options)
        model.tie_weights()
    else:
        skipped = heads.unquantised(path) if head else None
        if whole := trial.train.modules_to_save:  # a list of our own replaces transformers', which is the output layer
            skipped = [*(skipped or ["lm_head"]), *(rf"(.*\.)?{re.escape(name)}($|\.)" for name in whole)]
        options |= _quantization(trial, config.to_dict(), dtype, skipped) | placement(trial, device)
        options |= {"config": config, "ignore_mismatched_sizes": True} if head else {}
        options |= {"trust_remote_code": settings.trust_remote_code, "output_loading_info": True}
        model, loading = kind.from_pretrained(path, **options)
        if head:
            heads.mark(model, path)
            heads.seed(model, loading, trial.study_seed, partitioned=strategy.zero_stage == 3)
    if head:
        model.config.get_text_config().pad_token_id = head["pad_id"]
    for module in model.modules():
        if isinstance(module, Linear4bit):  # a checkpoint that is already quantised brings a type of its own
            module.compute_dtype = dtype
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)  # int8 would log each cast
    compat.forbid_repacking(model)
    if max(rows, default=0) >= model.config.get_text_config().vocab_size:
        grow_embeddings(model, max(rows) + 1, partitioned=strategy.zero_stage == 3)
    model.name_or_path = model.config.name_or_path = settings.name
    return model


def placement(trial: TrialSettings, device: torch.device) -> dict[str, Any]:
    if trial.strategy.splits_layers and device.type == "cuda":
        limit = trial.resources.max_memory
        return {"device_map": "auto", "max_memory": limit and dict.fromkeys(range(torch.cuda.device_count()), limit)}
    is_whole = not trial.strategy.shards_weights or (trial.strategy.is_fsdp and not is_loaded_once(trial))
    return {"device_map": {"": device}} if is_whole else {}


def _quantization(
    trial: TrialSettings, config: dict[str, Any], dtype: torch.dtype, skipped: list[str] | None = None
) -> dict[str, Any]:
    settings, method = trial.model, architectures.quantized_with(config)
    if method in architectures.DEQUANTISERS:
        return {"quantization_config": getattr(transformers, architectures.DEQUANTISERS[method])(dequantize=True)}
    if method or settings.quantization == "none":
        return {}
    if settings.quantization == "int8":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)}
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        llm_int8_skip_modules=skipped,
        bnb_4bit_quant_type=settings.quantization,
        bnb_4bit_use_double_quant=settings.double_quant,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype if trial.strategy.shards_weights else torch.uint8,  # FSDP shards only floats
    )
    return {"quantization_config": four_bits}


def _attention(settings: Model, config: Any, device: torch.device) -> str | None:
    """None is the model's default, usually sdpa: it has a flash kernel too, and only it can share beginnings."""
    flash_runs = device.type == "cuda" and settings.dtype != "fp32" and importlib.util.find_spec("flash_attn")
    if settings.attention == "flash_attention_2" and not flash_runs:
        raise RunError("flash_attention_2 needs a GPU, 16 bits and the flash-attn package. Set model.attention: auto.")
    if settings.attention != "auto":
        return settings.attention
    # An encoder-decoder's position biases would reach PyTorch's slow bf16 kernel.
    return "eager" if device.type == "cpu" and settings.dtype == "bf16" and config.is_encoder_decoder else None


def rotary_border(model: Any) -> int | None:
    """Phi's rotary scaling changes for a whole batch once one example in it is longer than this."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def turn_off_dropout(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0


def untie(model: Any, head: Any) -> None:
    """Gives the output layer a weight of its own. `head` is the layer itself, not an adapter around it."""
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def grow_embeddings(model: Any, size: int, partitioned: bool) -> None:
    """New rows start at the mean of the old ones: no randomness, so every strategy starts alike."""
    old = model.config.get_text_config().vocab_size
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        with gathered([layer.weight], partitioned), torch.no_grad():
            layer.weight[old:] = layer.weight[:old].float().mean(0)
