"""Estimates a trial's memory on one device from the model's shape."""

from dataclasses import dataclass

from sweeper.sizing import ladder
from sweeper.sizing.ladder import BYTES
from sweeper.spec.trial import TrialSettings

Parts = dict[str, int]
_RUNTIME_BYTES = {"gpu": 2**30, "cpu": 0.8 * 2**30}  # the CUDA context and workspaces; or Python and its libraries
_OPTIMIZER_BYTES = {"adamw_8bit": 2, "paged_adamw_8bit": 2, "adafactor": 0, "sgd": 0}
USABLE = 0.9  # of a device's memory: the rest goes to fragmentation


def checkpoint_bytes(trainable: int) -> int:
    """In 32 bits: what trains, Adam's two states, and the best weights so far."""
    return 16 * trainable


@dataclass(frozen=True)
class Shape:
    """A model with one trial's adapters."""

    parameters: int
    trainable: int
    quantizable: int  # those of its linear layers, without the output layer
    experts: int  # those of a mixture's experts, which stay unquantised
    adapts_experts: bool
    linear_inputs: int  # the widths of all linear layers' inputs, summed
    widest: int  # of a layer's results for one token
    hidden: int
    vocabulary: int
    layers: int
    heads: int
    encoder_decoder: bool
    eager_attention: bool  # it has no other
    unfused_activation: bool
    attention_dropout: bool


@dataclass(frozen=True)
class Layout:
    device: str  # gpu or cpu
    ranks: int
    micro_batch_size: int
    activation_checkpointing: bool


@dataclass(frozen=True)
class Estimator:
    shape: Shape
    settings: TrialSettings
    on_gpu: bool
    devices: int  # of the trial
    device_bytes: int
    longest: int  # every example of a micro-batch is taken to have this many tokens,
    target_share: float  # and this share of targets

    @property
    def usable_bytes(self) -> float:
        return USABLE * min(self.device_bytes, self.settings.resources.max_memory or self.device_bytes)

    def first_fit(self) -> Layout:
        """Steps down until the estimate fits, or to the last rung."""
        ranks = 1 if self.settings.strategy.splits_layers else self.devices
        rung = ladder.first_rung(self.settings, self.on_gpu, ranks, self.longest)
        while True:
            layout = Layout("gpu" if self.on_gpu else "cpu", ranks, *rung)
            lower = ladder.step_down(self.settings.resources, *rung)
            if lower is None or sum(self.training(layout).values()) <= self.usable_bytes:
                return layout
            rung = lower

    def peak(self, layout: Layout) -> Parts:
        """`loading` is what it takes beyond training: a quantised model is loaded whole, and only then sharded."""
        parts, model = self.training(layout), self.settings.model
        is_whole_at_first = self.settings.strategy.shards_weights and model.quantization != "none"
        beyond = round(self.weights()) + parts["runtime"] - sum(parts.values()) if is_whole_at_first else 0
        return parts | ({"loading": beyond} if beyond > 0 else {})

    def weights(self) -> float:
        shape, model, stored = self.shape, self.settings.model, BYTES[self.settings.base_dtype]
        packed = {"none": stored, "int8": 1}.get(model.quantization, 0.5 + (1 if model.double_quant else 4) / 64)
        return shape.quantizable * packed + (shape.parameters - shape.quantizable) * stored

    def training(self, layout: Layout) -> Parts:
        shape, settings, strategy, weights = self.shape, self.settings, self.settings.strategy, self.weights()
        model, offload = settings.model, settings.resources.offload
        spare = ladder.spare_bytes(settings.resources, self.device_bytes, self.on_gpu, layout.activation_checkpointing)
        if strategy.shards_weights:  # a share, and the two layers that are whole at a time
            weights = (0 if offload == "all" else weights / layout.ranks) + 2 * weights / shape.layers
        elif model.quantization in ("nf4", "fp4") and ladder.stays_unpacked(model, shape.quantizable, spare):
            weights += shape.quantizable * BYTES[model.dtype]
        # Whole layers never divide evenly.
        here = min(1, 1 / self.devices + 1 / shape.layers) if strategy.splits_layers and self.on_gpu else 1
        trained, own = shape.trainable * here, BYTES[settings.trained_dtype]
        held = 1 / layout.ranks if strategy.is_sharded else 1
        states = _OPTIMIZER_BYTES.get(settings.train.optimizer, 8) + (4 if strategy.zero_stage else 0)
        copies = 2 if not strategy.is_sharded and layout.ranks > 1 else held  # DDP copies gradients into buckets
        parts = {
            "weights": weights * here,
            "adapters": 0 if settings.trains_base else trained * own,
            "gradients": trained * own * copies,
            "optimizer": 0 if offload != "none" and self.on_gpu else trained * states * held,
            "activations": self.activations(layout, here),
            "runtime": _RUNTIME_BYTES[layout.device],
        }
        return {name: round(size) for name, size in parts.items()}

    def activations(self, layout: Layout, share_of_layers: float) -> float:
        shape, model, checkpointing = self.shape, self.settings.model, layout.activation_checkpointing
        task = self.settings.task
        width, tokens = BYTES[model.dtype], layout.micro_batch_size * self.longest * task.sequences
        # For each token and layer: two norms' 32-bit inputs, the inputs of attention and the adapters, and the MLP's.
        layer = 8 * shape.hidden + width * (7 * shape.hidden + (6 if shape.unfused_activation else 4) * shape.widest)
        on_cpu = not self.on_gpu and (model.dtype == "bf16" or shape.attention_dropout)
        by_default = model.attention == "auto" and (shape.eager_attention or on_cpu)
        if model.attention == "eager" or shape.encoder_decoder or by_default:  # every pair of tokens has a weight
            layer += shape.heads * self.longest * (4 + width * (2 if shape.attention_dropout else 1))
        kept: float = shape.layers * (shape.hidden * width if checkpointing else layer)
        if model.quantization == "int8" and checkpointing:  # it holds each layer's input all the same
            kept += shape.linear_inputs * width
        kept *= share_of_layers / (2 if shape.encoder_decoder else 1)  # a token passes through one of the two stacks
        targets = min(tokens * task.logit_share(self.target_share), ladder.logit_rows(shape.vocabulary, self.on_gpu))
        logits = targets * shape.vocabulary * (4 if width == 4 else 6)  # 16-bit ones get a 32-bit copy
        # PEFT adds an adapter to the experts' weights in a copy, which the backward pass needs, and has a gradient for.
        copied = 2 / shape.layers + (0 if checkpointing else share_of_layers)
        return tokens * (kept + layer) + logits + shape.adapts_experts * shape.experts * width * copied
