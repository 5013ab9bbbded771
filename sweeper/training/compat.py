"""Every use of another library's private names, and every patch of one. `tests/training/test_compat.py` pins them."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from peft import PeftModel
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import transformers_weight_conversion as conversion
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS


class Trainer(transformers.Trainer):
    def sync_gradients(self, now: bool) -> None:
        self.accelerator.gradient_state._set_sync_gradients(now)  # DeepSpeed steps when it is set

    def save_checkpoint(self) -> None:
        self._use_shards(True)
        self._save_checkpoint(self.model_wrapped, None)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call and (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            return  # a checkpoint's shards hold the weights already
        self._use_shards(False)
        if not (self.is_fsdp_enabled and isinstance(self.model, PeftModel)):
            return super().save_model(output_dir, _internal_call)
        # Trainer would gather the whole frozen model. PEFT saves the embeddings too, if they have grown.
        embeddings = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        wanted = {parameter for layer in filter(None, embeddings) for parameter in layer.parameters()}
        named = self.model.named_parameters(remove_duplicate=False)
        whole = {
            name: each.detach().full_tensor().cpu() for name, each in named if each.requires_grad or each in wanted
        }
        if self.args.should_save:
            self._save(output_dir, whole)

    def _use_shards(self, sharded: bool) -> None:
        if self.is_fsdp_enabled:
            plugin = self.accelerator.state.fsdp_plugin
            plugin.state_dict_config = plugin.optim_state_dict_config = None
            plugin.set_state_dict_type("SHARDED_STATE_DICT" if sharded else "FULL_STATE_DICT")

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._use_shards(not Path(resume_from_checkpoint, "pytorch_model_fsdp.bin").exists())
        if self.is_fsdp_enabled or not isinstance(self.model, PeftModel):
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        self.load_adapter(resume_from_checkpoint)

    def load_adapter(self, folder: str) -> None:
        """PEFT would read it onto "cuda", which is GPU 0 for every rank."""
        self.model.load_adapter(folder, "default", is_trainable=True, torch_device="cpu")

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        """PEFT would serialise every quantised layer, only to leave it out."""
        if state_dict is None and getattr(self.model, "is_quantized", False):
            named = self.model.named_parameters(remove_duplicate=False)
            state_dict = {name: parameter.detach() for name, parameter in named if parameter.is_floating_point()}
        super()._save(output_dir, state_dict)


def attention_of(model: Any) -> str:
    return str(model.config._attn_implementation)


def forbid_data_parallel(arguments: transformers.TrainingArguments) -> None:
    """Trainer would copy a model onto every GPU that its one process sees."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


def expert_layer_names(model: Any) -> list[str]:
    """The names, from when each expert was a layer, that PEFT still takes in `target_modules` for this model."""
    family = conversion._MODEL_TO_CONVERSION_PATTERN.get(model.config.model_type)
    return list(conversion._MOE_TARGET_MODULE_MAPPING.get(family, ()))


@contextlib.contextmanager
def forward_replaced(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """The module's hooks still run around it."""
    own, module.forward = vars(module).get("forward"), forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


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


def fill_empty_token_rows(model: Any) -> None:
    """PEFT copies the rows that it trains. On a rank with no weights the copy is empty, and FSDP fails to move it.

    Only unmerging reads the copy, and a trial never merges.
    """
    for layer in model.modules():
        for name, rows in layer.trainable_tokens_original.items() if isinstance(layer, TrainableTokensLayer) else ():
            if rows.is_meta:
                layer.trainable_tokens_original[name] = torch.zeros_like(rows, device="cpu")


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


class _BuildLock:
    """The system releases it when its holder dies. Each rank builds in turn, and all but the first find it done."""

    def __init__(self, path: str) -> None:
        self.lock = FileLock(f"{path}.sweeper")

    def try_acquire(self) -> bool:
        self.lock.acquire()
        return True

    def release(self) -> None:
        self.lock.release()


def outlive_killed_builds() -> None:
    """torch locks a build with a bare file, so after a kill while DeepSpeed compiles, all later runs wait for ever."""
    from torch.utils import cpp_extension

    vars(cpp_extension)["FileBaton"] = _BuildLock
