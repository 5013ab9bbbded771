"""Every use of another library's private names, and every patch of one. `tests/training/test_compat.py` pins them."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from filelock import FileLock
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import transformers_weight_conversion as conversion
from transformers import trainer_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS


def ready_for_training(model: Any, tokenizer: Any) -> None:
    """Refuses a quantisation that cannot train, and gives the model's config the tokenizer's special tokens."""
    trainer_utils.validate_quantization_for_training(model)
    trainer_utils.align_special_tokens(model, tokenizer)
    model.config.use_cache = False


def gather_trained_parameters(engine: Any) -> dict[str, torch.Tensor] | None:
    """Returns them on rank 0. DeepSpeed's public ways would gather ZeRO-3's whole frozen model too."""
    return engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)


def attention_of(model: Any) -> str:
    return str(model.config._attn_implementation)


def expert_layer_names(model: Any) -> list[str]:
    """Returns the names, from when each expert was a layer, that PEFT still takes in `target_modules`."""
    family = conversion._MODEL_TO_CONVERSION_PATTERN.get(model.config.model_type)
    return list(conversion._MOE_TARGET_MODULE_MAPPING.get(family, ()))


@contextlib.contextmanager
def forward_replaced(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """Replaces a module's `forward` for a moment. The module's hooks still run around it."""
    earlier_patch = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if earlier_patch is not None:
            module.forward = earlier_patch


@contextlib.contextmanager
def sdpa_masks_from(function: Callable[..., Any]) -> Iterator[None]:
    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = function
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]


def mark_dynamic(tensor: torch.Tensor, dimensions: Iterable[int]) -> None:
    """Tells the compiler that these sizes will change."""
    import torch._dynamo  # it takes seconds

    torch._dynamo.maybe_mark_dynamic(tensor, list(dimensions))


def compiler_settings() -> contextlib.AbstractContextManager[None]:
    """Lets a parameter's size be dynamic too, and lets one function have code for all of a worker's kinds of input."""
    import torch._dynamo

    return torch._dynamo.config.patch(
        force_parameter_static_shapes=False, force_nn_module_property_static_shapes=False, recompile_limit=32
    )


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def forbid_repacking(model: Any) -> None:
    """Keeps the first evaluation from repacking 4-bit weights, which on some CPUs makes later gradients wrong."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


@functools.cache  # it patches once, and the patch lasts as long as the returned library
def dequantise_any_width_on_cpu() -> torch.library.Library:
    """Hands bitsandbytes' CPU kernel each 4-bit weight as one long row.

    With AVX-512, that kernel takes every row for a whole number of blocks. For any other width it scales the weights
    by the wrong blocks' maxima, without a word.
    """
    kernel = torch.library.get_kernel("bitsandbytes::dequantize_4bit", "CPU")

    def dequantise(
        keys: Any, packed: torch.Tensor, maxima: torch.Tensor, block_size: int, kind: str, shape: list[int], dtype: Any
    ) -> torch.Tensor:
        one_row = [1, math.prod(shape)]
        return kernel.call_boxed(keys, packed, maxima, block_size, kind, one_row, dtype).view(shape)

    library = torch.library.Library("bitsandbytes", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns of any kernel that is replaced
        library.impl("dequantize_4bit", dequantise, "CPU", with_keyset=True, allow_override=True)
    return library


def read_token_rows_with(read: Callable[[Any, list[int]], torch.Tensor]) -> None:
    """Replaces PEFT's way to read rows of a partitioned embedding, which works only with CUDA."""
    TrainableTokensLayer._collect_token_weights = lambda layer, weight, rows, width: read(weight, rows)


def fill_empty_token_rows(model: Any) -> None:
    """Fills PEFT's copy of the rows that it trains with zeros, on a rank that has no weights.

    The copy is empty there, and FSDP would fail to move it. Only unmerging reads the copy, and a trial never merges.
    """
    for layer in model.modules():
        if not isinstance(layer, TrainableTokensLayer):
            continue
        for name, rows in layer.trainable_tokens_original.items():
            if rows.is_meta:
                layer.trainable_tokens_original[name] = torch.zeros_like(rows, device="cpu")


def allow_accumulation(engine: Any) -> None:
    """Tells DeepSpeed's optimiser that a step may have several micro-batches.

    Its config says that there is one, and with offload ZeRO-2 would then clip by the last one's norm.
    """
    engine.optimizer.gradient_accumulation_steps = 2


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


class _BuildLock:
    """A lock that the system releases when its holder dies. The ranks build in turn; all but one find it done."""

    def __init__(self, path: str) -> None:
        self.lock = FileLock(f"{path}.sweeper")

    def try_acquire(self) -> bool:
        self.lock.acquire()
        return True

    def release(self) -> None:
        self.lock.release()


def outlive_killed_builds() -> None:
    """Replaces torch's build lock, a bare file. After a kill while DeepSpeed compiles, it would stay for ever."""
    from torch.utils import cpp_extension

    vars(cpp_extension)["FileBaton"] = _BuildLock


def layer_classes(model: Any) -> list[str]:
    """Returns the names of the classes that transformers says to shard whole, but for one around the embeddings.

    BERT has such a class. accelerate shards the embeddings by themselves, and fails if they are sharded already.
    """
    names = getattr(model, "_no_split_modules", None) or ()
    embeddings = model.get_input_embeddings()
    layers = [module for module in model.modules() if type(module).__name__ in names]
    return sorted({type(layer).__name__ for layer in layers if embeddings not in layer.children()})
