"""Reads from a model's config how it must be loaded and trained. It needs no torch, so the driver can ask too."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from sweeper.errors import InputError
from sweeper.spec.objectives import SFT, TrainingObjective
from sweeper.spec.settings import Spec

Config = Mapping[str, Any]

_OVERFLOW_IN_FP16 = ("t5", "mt5", "umt5", "longt5", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text")
HEAD_MODULES = ("score", "classifier", "pre_classifier", "pooler", "head")  # at the top of a model that scores texts
_SCORES_ITS_PADDING = ("xlnet", "fnet")
_LEARNED_POSITIONS = ("gpt2", "opt", "gpt_neo", "gpt_bigcode")
_CONTEXT_SETTINGS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_NAME_THE_UNQUANTISED = "Name the unquantised model: sweeper quantises it as it loads."
# transformers can load these into 16 bits, given this class of config.
DEQUANTISERS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def model_class(objective: TrainingObjective, config: Config) -> str:
    """Returns the name of the auto class of transformers that loads this model for this objective."""
    auto = _auto_mappings()
    is_encoder_decoder = bool(config.get("is_encoder_decoder"))
    usual = f"AutoModelFor{objective.head(is_encoder_decoder)}"
    if objective.has_head or is_encoder_decoder:
        return usual
    model_type = config.get("model_type")
    remote_classes = config.get("auto_map") or {}
    if usual in remote_classes or model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return usual
    if model_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return "AutoModelForImageTextToText"
    if "AutoModel" in remote_classes:
        return "AutoModel"
    return usual


def is_encoder(config: Config) -> bool:
    """Returns whether the model is an encoder alone, such as BERT."""
    is_masked_lm = config.get("model_type") in _auto_mappings().MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return is_masked_lm and not (config.get("is_decoder") or config.get("is_encoder_decoder"))


def _auto_mappings() -> ModuleType:
    return importlib.import_module("transformers.models.auto.modeling_auto")  # as an attribute, it would want torch


def check_objective(spec: Spec, config: Config) -> None:
    """Refuses a model that cannot be trained with the spec's objective."""
    task = spec.train.task
    name = spec.built_in()[0].name
    if task is not SFT and config.get("is_encoder_decoder"):
        raise InputError(f"{name} is an encoder-decoder, which takes only objective: sft, and not {task.name}.")
    if task.has_head and config.get("model_type") in _SCORES_ITS_PADDING:
        raise InputError(f"{name} would score a text differently in each batch, since it reads the padding.")


def text_config(config: Config) -> Config:
    """Returns the language model's part of a config. A multimodal model keeps it apart from the rest."""
    return config.get("text_config") or config


def encoder_positions(config: Config) -> int | None:
    """Returns the most tokens that an encoder takes, if its config says."""
    positions: int | None = config.get("max_position_embeddings")
    if positions and config.get("pad_token_id") == 1:  # RoBERTa and its kin number their positions from 2
        return positions - 2
    return positions


def overflows_in_fp16(config: Config) -> bool:
    return config.get("model_type") in _OVERFLOW_IN_FP16


def position_limit(config: Config) -> int | None:
    """Returns the size of a learned table of positions, past which the model crashes.

    Rotary and relative positions run on past their limit, so such a model has None.
    """
    if config.get("model_type") not in _LEARNED_POSITIONS:
        return None
    return config.get("n_positions") or config.get("max_position_embeddings")


def context_length(config: Config) -> int | None:
    """Returns the most tokens that the model was made for, if its config says."""
    for name in _CONTEXT_SETTINGS:
        length: int | None = text_config(config).get(name)
        if length and length > 1:
            return length
    return None


def has_experts(config: Config) -> bool:
    """Returns whether the model is a mixture of experts."""
    text = text_config(config)
    return any(text.get(name) for name in ("num_experts", "num_local_experts", "n_routed_experts"))


def quantized_with(config: Config) -> str | None:
    """Returns the method with which a checkpoint is already quantised, or None if it is not."""
    quantization = config.get("quantization_config")
    if not quantization:
        return None
    if quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        return "bitsandbytes"
    return str(quantization.get("quant_method", "an unknown method")).lower()


def quantization_settings(spec: Spec, config: Config) -> dict[str, Any]:
    """Returns the settings that an already quantised checkpoint dictates. Refuses one that cannot train as asked."""
    name = spec.built_in()[0].name
    method = quantized_with(config)
    if method is None:
        return {}
    if method in DEQUANTISERS:
        return {"model.quantization": "none"}
    if method != "bitsandbytes":
        raise InputError(
            f"{name} is already quantised with {method}, whose layers sweeper cannot train. {_NAME_THE_UNQUANTISED}"
        )
    if spec.train.method == "full":
        raise InputError(f"{name} is already quantised, so it cannot be tuned in full. Name the unquantised model.")
    quantization = config["quantization_config"]
    is_8bit = quantization.get("load_in_8bit")
    is_in_integers = is_8bit or "float" not in quantization.get("bnb_4bit_quant_storage", "uint8")
    if spec.resources.parallelism.shards_weights and is_in_integers:
        raise InputError(
            f"{name} is stored as integers, which {spec.resources.strategy} cannot shard. {_NAME_THE_UNQUANTISED}"
        )
    if is_8bit:
        return {"model.quantization": "int8"}
    return {
        "model.quantization": quantization.get("bnb_4bit_quant_type", "fp4"),
        "model.double_quant": bool(quantization.get("bnb_4bit_use_double_quant")),
    }
