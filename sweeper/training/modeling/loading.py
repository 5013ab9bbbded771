"""Loads the base model."""

import importlib.util
import logging
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from bitsandbytes.nn import Linear4bit
from transformers import AutoConfig, BitsAndBytesConfig, set_seed

from sweeper.data.summary import HeadFacts
from sweeper.errors import RunError
from sweeper.models import architectures
from sweeper.spec.settings import Model
from sweeper.spec.trial import TrialSettings
from sweeper.training import compat
from sweeper.training.kernels.attention import take_over_sdpa
from sweeper.training.modeling import heads, label_units
from sweeper.training.modeling.partitions import gathered
from sweeper.training.ranks import Ranks

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _config_and_class(trial: TrialSettings, path: Path, head: HeadFacts | None) -> tuple[Any, Any]:
    config = AutoConfig.from_pretrained(path, trust_remote_code=trial.model.trust_remote_code)
    if head:
        heads.configure(config, head, trial.task.problem_type)
    return config, getattr(transformers, architectures.model_class(trial.task, config.to_dict()))


def build_empty(trial: TrialSettings, path: Path, head: HeadFacts | None = None, **options: Any) -> Any:
    """Returns the model's layers without its weights. Call it where parameters are made on the meta device."""
    config, model_class = _config_and_class(trial, path, head)
    model = model_class.from_config(config, trust_remote_code=trial.model.trust_remote_code, **options)
    if trial.task.has_head:
        heads.mark(model, path)
    return model


def is_loaded_once(trial: TrialSettings) -> bool:
    """Tells whether only rank 0 reads the weights, and FSDP sends each rank its shards. 4-bit ones cannot be sent."""
    return trial.strategy.is_fsdp and trial.model.quantization == "none"


def load_base(
    trial: TrialSettings,
    path: Path,
    token_ids: list[int],
    ranks: Ranks,
    on_host: bool = False,
    head: HeadFacts | None = None,
) -> Any:
    """Returns the model in `path`, with embeddings that have grown to hold `token_ids`."""
    device = torch.device("cpu") if on_host else ranks.device
    take_over_sdpa()
    set_seed(trial.study_seed)
    if is_loaded_once(trial) and ranks.rank > 0:
        model = _await_weights(trial, path, head, device)
    else:
        model = _read_weights(trial, path, head, device)
    text_config = model.config.get_text_config()
    if head:
        text_config.pad_token_id = head.pad_id
    if head and head.label_spread:
        label_units.set_up(model, head, path, partitioned=trial.strategy.zero_stage == 3)
    _set_up_quantized_layers(model, DTYPES[trial.base_dtype])
    if max(token_ids, default=0) >= text_config.vocab_size:
        grow_embeddings(model, max(token_ids) + 1, partitioned=trial.strategy.zero_stage == 3)
    model.name_or_path = model.config.name_or_path = trial.model.name
    return model


def _await_weights(trial: TrialSettings, path: Path, head: HeadFacts | None, device: torch.device) -> Any:
    """Returns a model whose parameters are empty until FSDP sends rank 0's."""
    config, _ = _config_and_class(trial, path, head)
    attention = _attention(trial.model, config, device)
    with init_empty_weights(include_buffers=False):  # some buffers are computed, and never sent
        model = build_empty(trial, path, head, dtype=DTYPES[trial.base_dtype], attn_implementation=attention)
    model.tie_weights()
    return model


def _read_weights(trial: TrialSettings, path: Path, head: HeadFacts | None, device: torch.device) -> Any:
    config, model_class = _config_and_class(trial, path, head)
    options = placement(trial, device)
    if quantization := _quantization(trial, config.to_dict(), _unquantized_modules(trial, path, head)):
        options["quantization_config"] = quantization
    if head:
        options |= {"config": config, "ignore_mismatched_sizes": True}
    model, loading = model_class.from_pretrained(
        path,
        dtype=DTYPES[trial.base_dtype],
        attn_implementation=_attention(trial.model, config, device),
        trust_remote_code=trial.model.trust_remote_code,
        output_loading_info=True,
        **options,
    )
    if head:
        heads.mark(model, path)
        heads.seed(model, head, loading, trial.study_seed, partitioned=trial.strategy.zero_stage == 3)
    return model


def _unquantized_modules(trial: TrialSettings, path: Path, head: HeadFacts | None) -> list[str] | None:
    """Returns patterns for the modules that train whole. With None, transformers spares the output layer."""
    whole = [rf"(.*\.)?{re.escape(name)}($|\.)" for name in trial.train.modules_to_save]
    if head:
        return [*heads.unquantised(path), *whole]
    if whole:
        return ["lm_head", *whole]  # a list of ours replaces transformers' own
    return None


def _set_up_quantized_layers(model: Any, dtype: torch.dtype) -> None:
    for module in model.modules():
        if isinstance(module, Linear4bit):
            module.compute_dtype = dtype  # a checkpoint that is already quantised brings a type of its own
            if module.in_features % module.weight.blocksize:
                compat.dequantise_any_width_on_cpu()
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)  # int8 would log each cast
    compat.forbid_repacking(model)


def placement(trial: TrialSettings, device: torch.device) -> dict[str, Any]:
    """Returns the arguments that tell `from_pretrained` where the layers go."""
    strategy = trial.strategy
    if strategy.splits_layers and device.type == "cuda":
        limits = None
        if trial.resources.max_memory:
            limits = dict.fromkeys(range(torch.cuda.device_count()), trial.resources.max_memory)
        return {"device_map": "auto", "max_memory": limits}
    if strategy.zero_stage == 3 or is_loaded_once(trial):  # the strategy places them
        return {}
    return {"device_map": {"": device}}


def _quantization(trial: TrialSettings, config: dict[str, Any], unquantized: list[str] | None) -> Any:
    """Returns the quantisation config to load with, or None for the model's own."""
    settings = trial.model
    published_method = architectures.quantized_with(config)
    if published_method in architectures.DEQUANTISERS:
        return getattr(transformers, architectures.DEQUANTISERS[published_method])(dequantize=True)
    if published_method or settings.quantization == "none":
        return None
    if settings.quantization == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=unquantized)
    dtype = DTYPES[trial.base_dtype]
    return BitsAndBytesConfig(
        load_in_4bit=True,
        llm_int8_skip_modules=unquantized,
        bnb_4bit_quant_type=settings.quantization,
        bnb_4bit_use_double_quant=settings.double_quant,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype if trial.strategy.shards_weights else torch.uint8,  # FSDP shards only floats
    )


def _attention(settings: Model, config: Any, device: torch.device) -> str | None:
    """Returns None for the model's default, usually sdpa: it has a flash kernel too, and only it shares beginnings."""
    if settings.attention == "flash_attention_2" and not _can_run_flash_attention(settings, device):
        raise RunError("flash_attention_2 needs a GPU, 16 bits and the flash-attn package. Set model.attention: auto.")
    if settings.attention != "auto":
        return settings.attention
    if device.type == "cpu" and settings.dtype == "bf16" and config.is_encoder_decoder:
        return "eager"  # its position biases would reach PyTorch's slow bf16 kernel
    return None


def _can_run_flash_attention(settings: Model, device: torch.device) -> bool:
    return device.type == "cuda" and settings.dtype != "fp32" and importlib.util.find_spec("flash_attn") is not None


def rotary_border(model: Any) -> int | None:
    """Returns the length past which Phi's rotary scaling changes, for a whole batch if one example is longer."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings")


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
    """Adds rows that start at the mean of the old ones. With no randomness, every strategy starts alike."""
    old = model.config.get_text_config().vocab_size
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        with gathered([layer.weight], partitioned), torch.no_grad():
            layer.weight[old:] = layer.weight[:old].float().mean(0)
