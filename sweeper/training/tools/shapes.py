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

from sweeper.data.summary import HeadFacts
from sweeper.protocol.messages import Params
from sweeper.spec.settings import Spec
from sweeper.spec.trial import TrialSettings
from sweeper.training import compat
from sweeper.training.modeling import adapters, loading
from sweeper.training.modeling.chaining import EarlierAdapter

_ADAPTABLE = (torch.nn.Linear, Conv1D, torch.nn.Embedding)


def inspect(
    spec: Spec, folder: Path, points: list[Params], head: HeadFacts | None = None, adapter: str | None = None
) -> dict[str, Any]:
    def build() -> Any:
        with torch.device("meta"):
            return loading.build_empty(TrialSettings.of(spec, {}), folder, head)

    base = build()
    text = re.compile(adapters.text_part(base))
    text_modules = {name: module for name, module in base.named_modules() if text.fullmatch(name)}
    try:
        whole_modules = EarlierAdapter(Path(adapter), base).whole_modules if adapter else []
    except (ValueError, SafetensorError) as error:
        return {"unfit": str(error)}
    sizes = _sizes(base, text_modules)
    try:
        shapes = [sizes | _trained_sizes(build(), TrialSettings.of(spec, point), whole_modules) for point in points]
    except ValueError as error:
        return {"refused": str(error).splitlines()[0]}
    return _module_names(base, text_modules) | {"shapes": shapes}


def _module_names(base: Any, text_modules: dict[str, Any]) -> dict[str, Any]:
    """Returns the names that `target_modules` may match, and those of the blocks around them."""
    adaptable = [name for name, module in text_modules.items() if isinstance(module, _ADAPTABLE)]
    blocks = [name for name in text_modules.keys() - adaptable if name]
    for name, module in text_modules.items():
        if _expert_weights(module):
            adaptable += [f"{name}.{alias}" for alias in compat.expert_layer_names(base)]
    return {"adaptable": adaptable, "blocks": blocks}


def _trained_sizes(base: Any, settings: TrialSettings, whole_modules: list[str]) -> dict[str, Any]:
    with torch.device("meta"):
        frozen = adapters.frozen_modules(base, settings)
        model = adapters.make_trainable(base, settings, [], commit=None, frozen=frozen, whole_modules=whole_modules)
    adapts_experts = any(isinstance(module, ParamWrapper) for module in model.modules())
    return {"trainable": adapters.count_trainable(model), "adapts_experts": adapts_experts}


def _expert_weights(module: Any) -> list[torch.Tensor]:
    """Returns the few tensors in which a mixture keeps all its experts. bitsandbytes does not quantise them."""
    if "Experts" not in type(module).__name__:
        return []
    return [parameter for parameter in module.parameters(recurse=False) if parameter.ndim == 3]


def _linear_layers(base: Any) -> dict[str, tuple[int, int]]:
    """Returns the inputs and outputs of each linear layer that can be quantised: all but the output layer and head."""
    head_modules = tuple(getattr(base, "head_modules", ()))
    sizes = {}
    for name, module in base.named_modules():
        if module is base.get_output_embeddings() or name.startswith(head_modules):
            continue
        if isinstance(module, Conv1D):
            sizes[name] = (module.weight.shape[0], module.weight.shape[1])
        elif isinstance(module, torch.nn.Linear):
            sizes[name] = (module.weight.shape[1], module.weight.shape[0])
    return sizes


def _sizes(base: Any, text_modules: dict[str, Any]) -> dict[str, Any]:
    vocabulary, hidden = base.get_input_embeddings().weight.shape
    linears = _linear_layers(base)
    text_inputs = []
    text_outputs = []
    for name, (inputs, outputs) in linears.items():
        if name in text_modules and outputs != vocabulary:
            text_inputs.append(inputs)
            text_outputs.append(outputs)
    experts = [weight for module in text_modules.values() for weight in _expert_weights(module)]
    expert_width = min((weight[0].numel() // hidden for weight in experts), default=0)
    routed_width = expert_width * getattr(base.config.get_text_config(), "num_experts_per_tok", 1)
    return {
        "parameters": sum(parameter.numel() for parameter in base.parameters()),
        "quantizable": sum(inputs * outputs for inputs, outputs in linears.values()),
        "experts": sum(weight.numel() for weight in experts),
        "linear_inputs": sum(text_inputs),
        "widest": max(routed_width, *text_outputs),
        "hidden": hidden,
        "vocabulary": vocabulary,
        **_config_facts(base),
    }


def _config_facts(base: Any) -> dict[str, Any]:
    config = base.config
    text = config.get_text_config()
    layers = getattr(text, "num_hidden_layers", None) or text.num_layers
    if config.is_encoder_decoder:
        layers *= 2
    return {
        "layers": layers,
        "heads": getattr(text, "num_attention_heads", 0),
        "encoder_decoder": config.is_encoder_decoder,
        "eager_attention": compat.attention_of(base) == "eager",
        # Written out in Python, this activation keeps each of its intermediate results.
        "unfused_activation": "gelu_new" in config.to_dict().values(),
        "attention_dropout": bool(getattr(text, "attn_pdrop", 0) or getattr(text, "attention_dropout", 0)),
    }


def main() -> None:
    asked = json.load(sys.stdin)
    points, head, adapter = asked["more"]
    if head is not None:
        head = HeadFacts.from_json(head)
    print(json.dumps(inspect(Spec.model_validate(asked["spec"]), Path(asked["folder"]), points, head, adapter)))


if __name__ == "__main__":
    main()
