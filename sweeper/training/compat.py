"""Every use of another library's private names, and every patch of one. `tests/training/test_compat.py` pins them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from peft.tuners.trainable_tokens import TrainableTokensLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS


class Trainer(transformers.Trainer):
    def sync_gradients(self, now: bool) -> None:
        self.accelerator.gradient_state._set_sync_gradients(now)  # DeepSpeed steps when it is set

    def save_checkpoint(self) -> None:
        self._save_checkpoint(self.model_wrapped, None)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        """PEFT would serialise every quantised layer, only to leave it out."""
        if state_dict is None and getattr(self.model, "is_quantized", False):
            named = self.model.named_parameters(remove_duplicate=False)
            state_dict = {name: parameter.detach() for name, parameter in named if parameter.is_floating_point()}
        super()._save(output_dir, state_dict)


def attention_of(model: Any) -> str:
    return str(model.config._attn_implementation)


def supports_flash_attention(auto_class: Any, config: Any) -> bool:
    return bool(getattr(auto_class._model_mapping.get(type(config), None), "_supports_flash_attn", False))


@contextlib.contextmanager
def sdpa_masks_from(function: Callable[..., Any]) -> Iterator[None]:
    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = function
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def forbid_repacking(model: Any) -> None:
    """On some CPUs the first evaluation repacks 4-bit weights, and training then goes on with wrong gradients."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def read_token_rows_with(read: Callable[[Any, list[int]], torch.Tensor]) -> None:
    """PEFT's own way to read rows of a partitioned embedding works only with CUDA."""
    TrainableTokensLayer._collect_token_weights = lambda layer, weight, rows, width: read(weight, rows)


def allow_accumulation(model: Any) -> None:
    """DeepSpeed is told of one micro-batch a step, and with offload ZeRO-2 would then clip by the last one's norm."""
    optimizer = getattr(model, "optimizer", None)
    if hasattr(optimizer, "gradient_accumulation_steps"):
        optimizer.gradient_accumulation_steps = 2  # type: ignore[union-attr]


class BaseLayers:
    """The base model's layers as loaded, to be put back after a trial.

    PEFT's own `unload` would keep trained token rows, and the next trial would start from them.
    """

    def __init__(self, base: Any) -> None:
        self.base = base
        self.children = [(module, dict(module._modules)) for module in base.modules()]
        self.attributes = set(vars(base))
        self.hooks = [(module, dict(module._forward_hooks)) for module in base.modules()]

    def restore(self, checkpointing: bool) -> None:
        if checkpointing:
            self.base.gradient_checkpointing_disable()
        for module, children in self.children:
            module._modules.update(children)
        for module, hooks in self.hooks:
            module._forward_hooks.clear()
            module._forward_hooks.update(hooks)
        for name in set(vars(self.base)) - self.attributes:
            delattr(self.base, name)
