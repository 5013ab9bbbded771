"""Turns `strategy` and `offload` into Trainer arguments, and checks that the model really ended up so."""

import contextlib
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from sweeper.errors import RunError
from sweeper.spec.strategies import Strategy
from sweeper.training import compat
from sweeper.training.ranks import TIMEOUT


def strategy_arguments(strategy: Strategy, offload: str, loaded_once: bool) -> dict[str, Any]:
    if not strategy.is_sharded:
        return {"ddp_broadcast_buffers": False}
    if strategy.is_fsdp:
        config = {"version": 2, "reshard_after_forward": True, "state_dict_type": "FULL_STATE_DICT"}
        config |= {"cpu_offload": offload == "all", "cpu_ram_efficient_loading": loaded_once}
        return {"fsdp": True, "fsdp_config": config}
    zero: dict[str, Any] = {"stage": strategy.zero_stage, "reduce_bucket_size": 50_000_000}
    if strategy.shards_weights:
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    to_host = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    if offload != "none":
        zero["offload_optimizer"] = to_host
    if offload == "all":
        zero["offload_param"] = to_host
    automatic = ["train_batch_size", "train_micro_batch_size_per_gpu"]
    automatic += ["gradient_accumulation_steps", "gradient_clipping"]
    precision = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    return {"deepspeed": {"zero_optimization": zero, **precision, **dict.fromkeys(automatic, "auto")}}


def join_deepspeed(backend: str) -> None:
    """DeepSpeed keeps its own record of the process group, and ZeRO-3 reads it while the model loads."""
    import deepspeed

    compat.outlive_killed_builds()
    deepspeed.init_distributed(dist_backend=backend, auto_mpi_discovery=False, timeout=TIMEOUT)


def gathered(parameters: list[Any], partitioned: bool) -> contextlib.AbstractContextManager[Any]:
    """Makes ZeRO-3's partitioned parameters whole for a moment; rank 0's changes to them are kept."""
    if not partitioned:
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameters, modifier_rank=0)


def confirm(model: Any, strategy: Strategy, world_size: int, expected: int) -> str:
    """The wrapper's name. The libraries fall back silently: to unconnected copies, or from FSDP to DDP."""
    kind = type(model).__name__
    if not strategy.is_sharded:
        real = expected == 1 or isinstance(model, torch.nn.parallel.DistributedDataParallel)
    elif strategy.is_fsdp:
        real = isinstance(model, FSDPModule)
    else:
        real = hasattr(model, "zero_optimization_stage") and model.zero_optimization_stage() == strategy.zero_stage
    if not real or world_size != expected:
        raise RunError(f"This trial should run {strategy.name} on {expected} ranks, but got a {kind} on {world_size}.")
    return kind


def reshard(model: Any) -> None:
    """After a forward pass with no backward, FSDP leaves the outermost parameters whole."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
