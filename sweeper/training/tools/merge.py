"""Merges an adapter into its base model, in host memory, which is likelier to hold an unquantised one."""

import copy
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers.pytorch_utils import Conv1D

from sweeper.models import whole_model
from sweeper.training.modeling import saving
from sweeper.training.modeling.loading import untie


def dequantised(model: Any) -> Any:
    """Returns a plain model with the weights that the quantised one computes with."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear4bit | Linear8bitLt)}
    if not layers:
        return model
    config = copy.deepcopy(model.config)
    generation = getattr(model, "generation_config", None)
    vars(config).pop("quantization_config")
    with torch.device("meta"):
        plain = type(model)(config)
    weights = model.dequantize().state_dict()
    for name in layers:
        if isinstance(plain.get_submodule(name), Conv1D):  # bitsandbytes turned it into a Linear
            weights[f"{name}.weight"] = weights[f"{name}.weight"].t().contiguous()
    # Loaded anew: `dequantize` leaves behind conversions that `save_pretrained` cannot undo.
    plain = type(model).from_pretrained(None, config=config, state_dict=weights, dtype=config.dtype)
    plain.generation_config = generation
    return plain


def merged(base: Any, weights: str) -> Any:
    embeddings = base.get_input_embeddings()
    head = base.get_output_embeddings()
    model = PeftModel.from_pretrained(base, weights)
    adapted = (layer.get_base_layer() for layer in model.modules() if isinstance(layer, LoraLayer))
    if head is not None and head.weight is embeddings.weight and any(layer in (embeddings, head) for layer in adapted):
        # The adapter changes one of the two, but merging it into the weight that they share would change both.
        untie(base, head)
    whole = model.merge_and_unload(safe_merge=True)
    head = whole.get_output_embeddings()
    if getattr(whole.config, "scale_decoder_outputs", False) and head.weight is not whole.get_input_embeddings().weight:
        # T5 scales its output only while it is tied, so the output layer takes the scale over.
        head.weight.data *= whole.config.d_model**-0.5
        whole.config.tie_word_embeddings = False
        whole.config.scale_decoder_outputs = False
    return whole


def save(model: Any, folder: Path, base: Path, has_head: bool) -> None:
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)  # the export gets the base's own
    saving.check_whole(folder, sum(parameter.numel() for parameter in model.parameters()))
    whole_model.restore_base_form(folder, base, has_head)
    saving.follow_umask(folder)
