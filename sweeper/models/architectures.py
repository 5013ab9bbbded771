"""What a model's config says of how it must be loaded and trained. It needs no torch, so the driver can ask too."""

import importlib
from collections.abc import Mapping
from typing import Any

from sweeper.errors import InputError
from sweeper.spec.objectives import SFT, TrainingObjective
from sweeper.spec.settings import Spec

Config = Mapping[str, Any]

_OVERFLOW_IN_FP16 = ("t5", "mt5", "umt5", "longt5", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text")
HEAD_MODULES = ("score", "classifier", "pre_classifier", "pooler", "head")  # at the top of a model that scores texts
_SCORES_ITS_PADDING = ("xlnet", "fnet")
# transformers can load these into 16 bits, given this class of config.
DEQUANTISERS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def model_class(objective: TrainingObjective, config: Config) -> str:
    """The name of transformers' auto class."""
    known = importlib.import_module("transformers.models.auto.modeling_auto")  # as an attribute, it would want torch

    usual = f"AutoModelFor{objective.head(bool(config.get('is_encoder_decoder')))}"
    if objective.has_head:
        return usual
    kind, own_code = config.get("model_type"), config.get("auto_map") or {}
    if config.get("is_encoder_decoder") or usual in own_code or kind in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return usual
    if kind in known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return "AutoModelForImageTextToText"
    return "AutoModel" if "AutoModel" in own_code else usual


def is_encoder(config: Config) -> bool:
    known = importlib.import_module("transformers.models.auto.modeling_auto").MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return config.get("model_type") in known and not (config.get("is_decoder") or config.get("is_encoder_decoder"))


def check_objective(spec: Spec, config: Config) -> None:
    task, name = spec.train.task, spec.built_in()[0].name
    if task is not SFT and config.get("is_encoder_decoder"):
        raise InputError(f"{name} is an encoder-decoder, which takes only objective: sft, and not {task.name}.")
    if task.has_head and config.get("model_type") in _SCORES_ITS_PADDING:
        raise InputError(f"{name} would score a text differently in each batch, since it reads the padding.")


def encoder_positions(config: Config) -> int | None:
    """RoBERTa and its kin number their positions from 2."""
    limit = config.get("max_position_embeddings")
    return limit and limit - 2 * (config.get("pad_token_id") == 1)


def overflows_in_fp16(config: Config) -> bool:
    return config.get("model_type") in _OVERFLOW_IN_FP16


def position_limit(config: Config) -> int | None:
    """Rotary and relative positions run past their limit; a learned table of positions crashes there."""
    is_learned = config.get("model_type") in ("gpt2", "opt", "gpt_neo", "gpt_bigcode")
    return config.get("n_positions") or config.get("max_position_embeddings") if is_learned else None


def context_length(config: Config) -> int | None:
    """The most tokens that the model was made for, if its config says."""
    text = config.get("text_config") or config
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
    return next((text[name] for name in names if (text.get(name) or 0) > 1), None)


def has_experts(config: Config) -> bool:
    text = config.get("text_config") or config
    return any(text.get(name) for name in ("num_experts", "num_local_experts", "n_routed_experts"))


def quantized_with(config: Config) -> str | None:
    """The method, for a checkpoint that is already quantised."""
    found = config.get("quantization_config") or {}
    is_bnb = found.get("load_in_4bit") or found.get("load_in_8bit")
    return "bitsandbytes" if is_bnb else str(found.get("quant_method", "an unknown method")).lower() if found else None


def quantization_settings(spec: Spec, config: Config) -> dict[str, Any]:
    """The settings that an already quantised checkpoint dictates. Refuses one that cannot be trained as asked."""
    name, method, found = spec.built_in()[0].name, quantized_with(config), config.get("quantization_config", {})
    if method is None or method in DEQUANTISERS:
        return {"model.quantization": "none"} if method else {}
    mend = "Name the unquantised model: sweeper quantises it as it loads."
    if method != "bitsandbytes":
        raise InputError(f"{name} is already quantised with {method}, whose layers sweeper cannot train. {mend}")
    if spec.train.method == "full":
        raise InputError(f"{name} is already quantised, so it cannot be tuned in full. Name the unquantised model.")
    is_packed = found.get("load_in_8bit") or "float" not in found.get("bnb_4bit_quant_storage", "uint8")
    if spec.resources.parallelism.shards_weights and is_packed:
        raise InputError(f"{name} is stored as integers, which {spec.resources.strategy} cannot shard. {mend}")
    if found.get("load_in_8bit"):
        return {"model.quantization": "int8"}
    double = bool(found.get("bnb_4bit_use_double_quant"))
    return {"model.quantization": found.get("bnb_4bit_quant_type", "fp4"), "model.double_quant": double}
