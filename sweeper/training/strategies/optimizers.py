"""The optimiser and the learning-rate schedule that the `train` section names. Names and defaults are transformers'."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from bitsandbytes import optim as bitsandbytes_optim
from transformers.optimization import Adafactor, get_scheduler

from sweeper.spec.settings import Train

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw_torch_fused": functools.partial(torch.optim.AdamW, fused=True),
    "adamw_torch": torch.optim.AdamW,
    "adamw_8bit": functools.partial(bitsandbytes_optim.AdamW, optim_bits=8),
    "paged_adamw_8bit": functools.partial(bitsandbytes_optim.AdamW, optim_bits=8, is_paged=True),
    "paged_adamw_32bit": functools.partial(bitsandbytes_optim.AdamW, optim_bits=32, is_paged=True),
    "adafactor": functools.partial(Adafactor, scale_parameter=False, relative_step=False),
    "sgd": torch.optim.SGD,
}
ELEMENTWISE = ("adamw_torch_fused", "adamw_torch", "sgd")  # these do not care how values are grouped into tensors
_BIAS_OR_NORM = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def make_optimizer(model: Any, train: Train) -> torch.optim.Optimizer:
    if train.optimizer.endswith("8bit"):
        _keep_embeddings_in_32_bits(model)
    return OPTIMIZERS[train.optimizer](parameter_groups(model, train.weight_decay), lr=train.learning_rate)


def parameter_groups(model: Any, weight_decay: float) -> list[dict[str, Any]]:
    """Returns what decays, and then the biases and norms. A checkpoint's optimiser state goes by this order."""
    in_layer_norms = set()
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            in_layer_norms.update(module.parameters())
    decaying = []
    exempt = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter in in_layer_norms or _BIAS_OR_NORM.search(name):
            exempt.append(parameter)
        else:
            decaying.append(parameter)
    return [{"params": decaying, "weight_decay": weight_decay}, {"params": exempt, "weight_decay": 0.0}]


def _keep_embeddings_in_32_bits(model: Any) -> None:
    """Exempts the embeddings from an 8-bit optimiser's state, in which they would be unstable."""
    overrides = bitsandbytes_optim.GlobalOptimManager.get_instance()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            overrides.register_module_override(module, "weight", {"optim_bits": 32})


def make_lr_schedule(optimizer: torch.optim.Optimizer, train: Train, steps: int) -> Any:
    warmup_steps = math.ceil(round(train.warmup_ratio * steps, 9))  # rounded first, or 0.07 * 100 would make 8
    return get_scheduler(
        train.lr_scheduler, optimizer, num_warmup_steps=min(warmup_steps, steps - 1), num_training_steps=steps
    )
