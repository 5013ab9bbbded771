"""`zero2` and `zero3`: DeepSpeed shards the gradients and the optimiser's state, and at stage 3 the weights too."""

import logging
from pathlib import Path
from typing import Any

import torch
from accelerate import DeepSpeedPlugin
from transformers.integrations import HfDeepSpeedConfig

from sweeper.errors import RunError
from sweeper.spec.trial import TrialSettings
from sweeper.training import compat
from sweeper.training.ranks import TIMEOUT, Ranks
from sweeper.training.strategies.engine import Engine


def join(settings: TrialSettings, ranks: Ranks) -> HfDeepSpeedConfig:
    """Starts DeepSpeed. Call it before the model loads, and keep the result.

    transformers partitions a model while it loads only if that config is alive, and DeepSpeed then reads its own record
    of the process group.
    """
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    compat.outlive_killed_builds()
    deepspeed.init_distributed(dist_backend=ranks.backend, auto_mpi_discovery=False, timeout=TIMEOUT)
    return HfDeepSpeedConfig(_config(settings, ranks))


def _config(settings: TrialSettings, ranks: Ranks) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": settings.strategy.zero_stage, "reduce_bucket_size": 50_000_000}
    if settings.strategy.shards_weights:
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    to_host = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    if settings.resources.offload != "none":
        zero["offload_optimizer"] = to_host
    if settings.resources.offload == "all":
        zero["offload_param"] = to_host
    return {
        "zero_optimization": zero,
        "bf16": {"enabled": settings.model.dtype == "bf16"},
        "fp16": {"enabled": settings.model.dtype == "fp16"},
        "gradient_clipping": settings.train.max_grad_norm,
        # The real sizes vary, so the loop itself says which micro-batch is a step's last.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "train_batch_size": ranks.size,
    }


class ZeroEngine(Engine):
    """DeepSpeed clips and updates inside a step's last backward pass, so `step` only advances the schedule."""

    def __init__(self, model: Any, settings: TrialSettings, steps: int, ranks: Ranks) -> None:
        super().__init__(model, settings, steps, ranks)
        compat.allow_accumulation(self.wrapped)

    def accelerator_options(self) -> dict[str, Any]:
        return {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=_config(self.settings, self.ranks))}

    def is_wrapped_as_asked(self) -> bool:
        if not hasattr(self.wrapped, "zero_optimization_stage"):
            return False
        return bool(self.wrapped.zero_optimization_stage() == self.settings.strategy.zero_stage)

    def backward(self, loss: torch.Tensor) -> None:
        self.accelerator.backward(loss, scale_wrt_gas=False)

    def save_weights(self, folder: Path) -> None:
        if self.settings.strategy.shards_weights and not self.settings.trains_base:
            tensors = compat.gather_trained_parameters(self.wrapped)
        else:
            tensors = self.accelerator.get_state_dict(self.wrapped)
        if self.ranks.is_first:
            self.model.save_pretrained(folder, state_dict=tensors)

    def save_model_and_optimizer(self, folder: Path) -> None:
        self.wrapped.save_checkpoint(str(folder), exclude_frozen_parameters=not self.settings.trains_base)

    def load_model_and_optimizer(self, folder: Path, gathered: bool) -> None:
        loaded, _ = self.wrapped.load_checkpoint(str(folder), load_module_strict=self.settings.trains_base)
        if loaded is None:  # it only logs that
            raise RunError(f"DeepSpeed could not load the checkpoint {folder}.")
