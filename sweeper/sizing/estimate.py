"""Estimates a trial's memory on one device from the model's shape."""

from dataclasses import dataclass

from sweeper.sizing import ladder
from sweeper.sizing.ladder import BYTES, Rung
from sweeper.spec.trial import TrialSettings

Parts = dict[str, int]  # bytes, by what takes them

_RUNTIME_BYTES = {"gpu": 2**30, "cpu": 0.8 * 2**30}  # the CUDA context and workspaces; or Python and its libraries
_OPTIMIZER_BYTES = {"adamw_8bit": 2, "paged_adamw_8bit": 2, "adafactor": 0, "sgd": 0}  # of state, for each parameter
_ADAM_BYTES = 8
USABLE = 0.9  # of a device's memory: the rest goes to fragmentation
_ALLOCATOR_MARGIN = 1.2  # torch keeps more of a GPU than it has handed out, and no other process can have that
_FEW_TOKENS = 1024  # In a pass of fewer, a GPU loses more time than dequantised weights save.


def checkpoint_bytes(trainable: int) -> int:
    """Returns a checkpoint's size. It has what trains, Adam's two states and the best weights so far, in 32 bits."""
    return 16 * trainable


def trials_that_fit(peak_bytes: int, device_bytes: int) -> int:
    """Returns how many trials a GPU holds, if torch allocates up to `peak_bytes` for each. That is at least one."""
    each = _ALLOCATOR_MARGIN * peak_bytes + _RUNTIME_BYTES["gpu"]
    return max(1, int(USABLE * device_bytes // each))


@dataclass(frozen=True)
class Shape:
    """The sizes of a model with one trial's adapters."""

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
    """How a step's examples are spread over ranks and micro-batches."""

    device: str  # gpu or cpu
    ranks: int
    rung: Rung


@dataclass(frozen=True)
class Estimator:
    """Estimates the bytes that one trial takes on each of its devices."""

    shape: Shape
    settings: TrialSettings
    on_gpu: bool
    devices: int  # of the trial
    device_bytes: int
    longest: int  # Every example of a micro-batch is taken to have this many tokens.
    target_share: float  # the share of those tokens that are targets
    planned_trials: int = 1  # on its device

    @property
    def usable_bytes(self) -> float:
        return USABLE * self.settings.resources.capped(self.device_bytes // self.planned_trials)

    def first_fit(self) -> Layout:
        """Returns the fastest layout that fits by the estimate, or else the one that takes the least memory."""
        resources = self.settings.resources
        fastest = ladder.first_rung(self.settings, self.on_gpu, self._ranks, self.longest)
        sizes = ladder.micro_batch_sizes(resources, fastest.micro_batch_size)
        shares = ladder.checkpointed_shares(resources)
        share = next((share for share in shares if self._fits(Rung(sizes[-1], share))), shares[-1])
        unpacked = fastest.unpacked and self._has_room_to_unpack(sizes, share)
        size = next((size for size in sizes if self._fits(Rung(size, share, unpacked))), sizes[-1])
        return self._layout(Rung(size, share, unpacked))

    @property
    def _ranks(self) -> int:
        return 1 if self.settings.strategy.splits_layers else self.devices

    def _layout(self, rung: Rung) -> Layout:
        return Layout("gpu" if self.on_gpu else "cpu", self._ranks, rung)

    def _fits(self, rung: Rung) -> bool:
        return sum(self.training(self._layout(rung)).values()) <= self.usable_bytes

    def _has_room_to_unpack(self, sizes: list[int], checkpointed_share: float) -> bool:
        if not self.on_gpu:
            spare = ladder.spare_bytes(self.settings.resources, self.device_bytes, on_gpu=False)
            return ladder.unpacked_bytes(self.settings.model, self.shape.quantizable) <= spare
        example_tokens = self.longest * self.settings.task.sequences
        size = min((size for size in sizes if size * example_tokens >= _FEW_TOKENS), default=sizes[0])
        return self._fits(Rung(size, checkpointed_share, unpacked=True))

    def peak(self, layout: Layout) -> Parts:
        """Returns the parts of training and, as `loading`, whatever loading the model takes beyond them."""
        parts = self.training(layout)
        # A quantised model is loaded whole, and only then sharded.
        if self.settings.strategy.shards_weights and self.settings.model.quantization != "none":
            beyond_training = round(self._whole_weights()) + parts["runtime"] - sum(parts.values())
            if beyond_training > 0:
                parts["loading"] = beyond_training
        return parts

    def training(self, layout: Layout) -> Parts:
        """Returns what a training step takes at its height."""
        share_of_layers = self._share_of_layers()
        trainable = self.shape.trainable * share_of_layers
        trainable_bytes = trainable * BYTES[self.settings.trained_dtype]
        parts = {
            "weights": self._weights(layout) * share_of_layers,
            "adapters": 0 if self.settings.trains_base else trainable_bytes,
            "gradients": trainable_bytes * self._gradient_copies(layout),
            "optimizer": self._optimizer_state(layout, trainable),
            "activations": self._activations(layout, share_of_layers),
            "runtime": _RUNTIME_BYTES[layout.device],
        }
        return {name: round(size) for name, size in parts.items()}

    def _share_of_layers(self) -> float:
        """Returns the share of the model's layers that the fullest device runs."""
        if self.settings.strategy.splits_layers and self.on_gpu:
            return min(1, 1 / self.devices + 1 / self.shape.layers)  # Whole layers never divide evenly.
        return 1

    def _whole_weights(self) -> float:
        model = self.settings.model
        unquantized_bytes = BYTES[self.settings.base_dtype]
        quantized_bytes: float
        if model.quantization == "none":
            quantized_bytes = unquantized_bytes
        elif model.quantization == "int8":
            quantized_bytes = 1
        elif model.double_quant:  # Each block of 64 weights has a scale, of one byte or of four.
            quantized_bytes = 0.5 + 1 / 64
        else:
            quantized_bytes = 0.5 + 4 / 64
        others = self.shape.parameters - self.shape.quantizable
        return self.shape.quantizable * quantized_bytes + others * unquantized_bytes

    def _weights(self, layout: Layout) -> float:
        resources = self.settings.resources
        weights = self._whole_weights()
        if self.settings.strategy.shards_weights:
            gathered = 2 * weights / self.shape.layers  # Two layers are whole at a time.
            if resources.offload == "all":
                return gathered
            return weights / layout.ranks + gathered
        if layout.rung.unpacked:
            weights += ladder.unpacked_bytes(self.settings.model, self.shape.quantizable)
        return weights

    def _gradient_copies(self, layout: Layout) -> float:
        if self.settings.strategy.is_sharded:
            return 1 / layout.ranks
        if layout.ranks > 1 and self.settings.trains_base:
            return 2  # DDP copies gradients into buckets.
        return 1

    def _optimizer_state(self, layout: Layout, trainable: float) -> float:
        if self.on_gpu and self.settings.resources.offload != "none":
            return 0
        bytes_per_parameter = _OPTIMIZER_BYTES.get(self.settings.train.optimizer, _ADAM_BYTES)
        if self.settings.strategy.zero_stage:
            bytes_per_parameter += 4  # ZeRO keeps a 32-bit copy of what trains.
        state = trainable * bytes_per_parameter
        if self.settings.strategy.is_sharded:
            state *= 1 / layout.ranks
        return state

    def _activations(self, layout: Layout, share_of_layers: float) -> float:
        tokens = layout.rung.micro_batch_size * self.longest * self.settings.task.sequences
        per_token = self._kept_per_token(layout, share_of_layers) + self._layer_per_token()
        return tokens * per_token + self._logits(tokens) + self._expert_copies(layout, share_of_layers)

    @property
    def _number_bytes(self) -> int:
        """The size of one activation."""
        return BYTES[self.settings.model.dtype]

    def _layer_per_token(self) -> int:
        """Returns what one layer holds for each token."""
        shape = self.shape
        norm_inputs = 2 * 4 * shape.hidden  # two norms, in 32 bits
        attention_and_adapter_inputs = 7 * shape.hidden * self._number_bytes
        mlp_tensors = 6 if shape.unfused_activation else 4
        total = norm_inputs + attention_and_adapter_inputs + mlp_tensors * shape.widest * self._number_bytes
        if self._keeps_attention_weights():
            bytes_per_pair = 4 + self._number_bytes
            if shape.attention_dropout:
                bytes_per_pair += self._number_bytes
            total += shape.heads * self.longest * bytes_per_pair
        return total

    def _keeps_attention_weights(self) -> bool:
        """Returns whether attention holds a weight for every pair of tokens, as the eager kind does."""
        model = self.settings.model
        if model.attention == "eager" or self.shape.encoder_decoder:
            return True
        is_eager_on_cpu = not self.on_gpu and (model.dtype == "bf16" or self.shape.attention_dropout)
        return model.attention == "auto" and (self.shape.eager_attention or is_eager_on_cpu)

    def _kept_per_token(self, layout: Layout, share_of_layers: float) -> float:
        """Returns what a device's layers keep of each token for the backward pass."""
        shape = self.shape
        if_checkpointed = shape.layers * shape.hidden * self._number_bytes
        if self.settings.model.quantization == "int8":  # It holds each linear layer's input all the same.
            if_checkpointed += shape.linear_inputs * self._number_bytes
        checkpointed = layout.rung.checkpointed_share
        kept = checkpointed * if_checkpointed + (1 - checkpointed) * shape.layers * self._layer_per_token()
        if shape.encoder_decoder:  # A token passes through one of the two stacks.
            share_of_layers /= 2
        return kept * share_of_layers

    def _logits(self, tokens: int) -> float:
        vocabulary = self.shape.vocabulary
        targets = tokens * self.settings.task.logit_share(self.target_share)
        rows = min(targets, ladder.logit_rows(vocabulary, self.on_gpu))
        bytes_per_logit = self._number_bytes
        if bytes_per_logit < 4:  # 16-bit ones get a 32-bit copy.
            bytes_per_logit += 4
        return rows * vocabulary * bytes_per_logit

    def _expert_copies(self, layout: Layout, share_of_layers: float) -> float:
        """Returns the bytes of the copies in which PEFT adds an adapter to the experts' weights."""
        if not self.shape.adapts_experts:
            return 0
        copied_share = 2 / self.shape.layers  # one layer's copy, and its gradient
        copied_share += (1 - layout.rung.checkpointed_share) * share_of_layers  # those kept for the backward pass
        return self.shape.experts * self._number_bytes * copied_share
