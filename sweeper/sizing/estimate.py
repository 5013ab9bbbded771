"""Estimates a trial's memory on one device from the model's shape."""

import re
from dataclasses import dataclass

from sweeper.sizing.ladder import BYTES, stays_unpacked
from sweeper.spec.settings import Model, Train, target_patterns
from sweeper.spec.trial import TrialSettings

Parts = dict[str, int]
_RUNTIME_BYTES = {"gpu": 2**30, "cpu": 0.8 * 2**30}  # the CUDA context and workspaces; or Python and its libraries
_OPTIMIZER_BYTES = {"adamw_8bit": 2, "paged_adamw_8bit": 2, "adafactor": 0, "sgd": 0}


@dataclass(frozen=True)
class Shape:
    parameters: int
    linears: dict[str, list[int]]  # inputs and outputs of each, without the output layer
    adaptable: list[str]  # every layer that LoRA could be put on
    blocks: list[str]  # and every other module
    hidden: int
    vocabulary: int
    layers: int
    heads: int
    encoder_decoder: bool
    unfused_activation: bool
    attention_dropout: bool

    def trainable(self, train: Train) -> int:
        if train.method == "full":
            return self.parameters
        pattern = "|".join(target_patterns(train.target_modules).values())
        chosen = (size for name, size in self.linears.items() if re.fullmatch(pattern, name))
        return sum(train.lora_r * (inputs + outputs) + train.use_dora * outputs for inputs, outputs in chosen)


@dataclass(frozen=True)
class Layout:
    device: str  # gpu or cpu
    ranks: int
    micro_batch_size: int
    activation_checkpointing: bool


def estimate(shape: Shape, settings: TrialSettings, layout: Layout, longest: int, share: float, spare: int) -> Parts:
    """Bytes by part, for a micro-batch of examples that are all `longest` tokens, of which `share` are targets."""
    model, strategy, offload = settings.model, settings.strategy, settings.resources.offload
    stored, linear = BYTES[settings.base_dtype], sum(inputs * outputs for inputs, outputs in shape.linears.values())
    packed = {"none": stored, "int8": 1}.get(model.quantization, 0.5 + (1 if model.double_quant else 4) / 64)
    weights = linear * packed + (shape.parameters - linear) * stored
    if strategy.shards_weights:  # a share, and the two layers that are whole at a time
        weights = (0 if offload == "all" else weights / layout.ranks) + 2 * weights / shape.layers
    elif model.quantization in ("nf4", "fp4") and stays_unpacked(model, linear, spare):
        weights += linear * BYTES[model.dtype]
    trained, own = shape.trainable(settings.train), BYTES[settings.trained_dtype]
    held = 1 / layout.ranks if strategy.is_sharded else 1
    states = _OPTIMIZER_BYTES.get(settings.train.optimizer, 8) + (4 if strategy.zero_stage else 0)
    copies = 2 if not strategy.is_sharded and layout.ranks > 1 else held  # DDP copies gradients into buckets
    parts = {
        "weights": weights,
        "adapters": 0 if settings.trains_base else trained * own,
        "gradients": trained * own * copies,
        "optimizer": 0 if offload != "none" and layout.device == "gpu" else trained * states * held,
        "activations": _activations(shape, model, layout, longest, share),
        "runtime": _RUNTIME_BYTES[layout.device],
    }
    return {name: round(size) for name, size in parts.items()}


def _activations(shape: Shape, model: Model, layout: Layout, longest: int, target_share: float) -> float:
    width, widest = BYTES[model.dtype], max(outputs for _, outputs in shape.linears.values())
    # For each token and layer: two norms' 32-bit inputs, the inputs of attention and the adapters, and the MLP's.
    layer = 8 * shape.hidden + width * (7 * shape.hidden + (6 if shape.unfused_activation else 4) * widest)
    on_cpu = layout.device == "cpu" and (model.dtype == "bf16" or shape.attention_dropout)
    if model.attention == "eager" or shape.encoder_decoder or (model.attention == "auto" and on_cpu):
        layer += shape.heads * longest * (4 + width * (2 if shape.attention_dropout else 1))
    kept: float = shape.layers * (shape.hidden * width if layout.activation_checkpointing else layer)
    kept /= 2 if shape.encoder_decoder else 1  # a token passes through one of the two stacks
    logits = target_share * shape.vocabulary * (4 if width == 4 else 6)  # 16-bit ones get a 32-bit copy
    return layout.micro_batch_size * longest * (kept + layer + logits)
