"""Activation checkpointing, in all of a model's layers or in some."""

import math
from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer


def checkpoint_activations(base: Any, share: float) -> None:
    """Has that share of each stack's layers compute their activations again in the backward pass.

    They are the first ones: by their turn, the others have freed what they kept.
    """
    base.gradient_checkpointing_enable({"use_reentrant": False})  # the re-entrant kind crashes under DDP
    for module in base.modules():
        stack = [child for child in module.children() if isinstance(child, GradientCheckpointingLayer)]
        for layer in stack[math.ceil(share * len(stack)) :]:
            layer.gradient_checkpointing = False
