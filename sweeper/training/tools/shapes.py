"""Prints a model's layers and sizes as JSON, from its config alone. Standard input names the spec and the points."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from safetensors import SafetensorError
from transformers.pytorch_utils import Conv1D

from sweeper.protocol.messages import Params
from sweeper.spec.settings import Spec
from sweeper.spec.trial import TrialSettings
from sweeper.training import adapters, compat, model
from sweeper.training.chaining import EarlierAdapter
from sweeper.training.saving import count_trainable

_ADAPTABLE = (torch.nn.Linear, Conv1D, torch.nn.Embedding)


def inspect(
    spec: Spec, folder: Path, points: list[Params], head: model.Head = None, adapter: str | None = None
) -> dict[str, Any]:
    def build() -> Any:
        with torch.device("meta"):
            return model.build_empty(TrialSettings.of(spec, {}), folder, head)

    base = build()
    text = re.compile(adapters.text_part(base))
    modules = {name: module for name, module in base.named_modules() if text.fullmatch(name)}
    adaptable = [name for name, module in modules.items() if isinstance(module, _ADAPTABLE)]
    fused = [name for name, module in modules.items() if _experts(module)]
    found: dict[str, Any] = {
        "adaptable": adaptable + [f"{name}.{alias}" for name in fused for alias in compat.expert_layer_names(base)],
        "blocks": [name for name in modules.keys() - adaptable if name],
        "shapes": [],
    }
    sizes = _sizes(base, modules)
    try:
        whole = EarlierAdapter(Path(adapter), base).whole_modules if adapter else []
    except (ValueError, SafetensorError) as error:
        return {"unfit": str(error)}
    for point in points:
        try:
            with torch.device("meta"):
                settings = TrialSettings.of(spec, point)
                frozen = adapters.frozen_modules(base, settings)
                tuned = adapters.make_trainable(build(), settings, [], None, frozen, whole)
        except ValueError as error:
            return {"refused": str(error).splitlines()[0]}
        on_experts = any(isinstance(module, ParamWrapper) for module in tuned.modules())
        found["shapes"].append(sizes | {"trainable": count_trainable(tuned), "adapts_experts": on_experts})
    return found


def _experts(module: Any) -> list[torch.Tensor]:
    """A mixture keeps all its experts' weights in a few tensors, which are no `Linear` for bitsandbytes to quantise."""
    return [each for each in module.parameters(recurse=False) if each.ndim == 3 and "Experts" in type(module).__name__]


def _sizes(base: Any, text_modules: dict[str, Any]) -> dict[str, Any]:
    head, config, text = base.get_output_embeddings(), base.config, base.config.get_text_config()
    vocabulary, hidden = base.get_input_embeddings().weight.shape
    scoring = tuple(getattr(base, "head_modules", ()))
    linears = {
        name: list(module.weight.shape)[:: 1 if isinstance(module, Conv1D) else -1]  # its inputs and its outputs
        for name, module in base.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head and not name.startswith(scoring)
    }
    used = [size for name, size in linears.items() if name in text_modules and size[1] != vocabulary]
    experts = [each for module in text_modules.values() for each in _experts(module)]
    layers = (getattr(text, "num_hidden_layers", None) or text.num_layers) * (2 if config.is_encoder_decoder else 1)
    routed = min((each[0].numel() // hidden for each in experts), default=0) * getattr(text, "num_experts_per_tok", 1)
    return {
        "parameters": sum(parameter.numel() for parameter in base.parameters()),
        "quantizable": sum(inputs * outputs for inputs, outputs in linears.values()),
        "experts": sum(each.numel() for each in experts),
        "linear_inputs": sum(inputs for inputs, _ in used),
        "widest": max(routed, *(outputs for _, outputs in used)),
        "hidden": hidden,
        "vocabulary": vocabulary,
        "layers": layers,
        "heads": getattr(text, "num_attention_heads", 0),
        "encoder_decoder": config.is_encoder_decoder,
        "eager_attention": compat.attention_of(base) == "eager",
        # Written out in Python, this activation keeps each of its intermediate results.
        "unfused_activation": "gelu_new" in config.to_dict().values(),
        "attention_dropout": bool(getattr(text, "attn_pdrop", 0) or getattr(text, "attention_dropout", 0)),
    }


if __name__ == "__main__":
    asked = json.load(sys.stdin)
    print(json.dumps(inspect(Spec.model_validate(asked["spec"]), Path(asked["folder"]), *asked["more"])))
