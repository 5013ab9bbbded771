"""Chooses what trains: LoRA adapters or the weights themselves, and in a multimodal model those of the text alone."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import set_seed
from transformers.pytorch_utils import Conv1D

from sweeper.spec.settings import Train, names_or_pattern, target_patterns
from sweeper.spec.trial import TrialSettings
from sweeper.training import compat
from sweeper.training.sharding import gathered


def text_part(base: Any) -> str:
    """A regular expression for the paths of the modules that text passes through."""
    if base.config.is_encoder_decoder or base.config.get_text_config() is base.config:
        return ".*"
    own = [
        name for name, module in base.named_modules() if module in (base.get_decoder(), base.get_output_embeddings())
    ]
    own += getattr(base, "head_modules", [])
    return ".*" if "" in own else rf"({'|'.join(map(re.escape, own))})(\..*)?"


def frozen_modules(base: Any, trial: TrialSettings) -> str:
    """A regular expression for the paths of the modules that must not train. It is empty if there are none.

    Those that text never reaches would stall DDP. And `all-linear` finds layers that only look linear.
    """
    patterns = [] if (text := text_part(base)) == ".*" else [f"(?!{text}$).*"]
    if trial.trains_base or names_or_pattern(trial.train.target_modules) != "all-linear":
        return "|".join(patterns)
    for name, module in base.named_modules():
        kind, path = type(module).__name__, re.sub(r"\d+", r"\\d+", re.escape(name))
        if "Router" in kind and isinstance(module, torch.nn.Linear):  # it returns the chosen experts too
            patterns.append(path)
        elif re.search("Mamba|Mixer", kind) and hasattr(module, "conv1d"):  # its kernel reads that weight by itself
            patterns.append(rf"{path}\.out_proj")
    return "|".join(dict.fromkeys(patterns))


def make_trainable(
    base: Any,
    trial: TrialSettings,
    rows: list[int],
    commit: str | None,
    frozen: str,
    whole: Sequence[str] = (),
) -> Any:
    """The tokens `rows` train too, and the modules `whole`. `frozen` is from `frozen_modules`."""
    train, whole = (
        trial.train,
        list(dict.fromkeys([*getattr(base, "head_modules", ()), *whole, *trial.train.modules_to_save])),
    )
    if trial.trains_base:
        for name, parameter in base.named_parameters():
            parameter.requires_grad &= re.fullmatch(frozen, name) is None
        return base
    config = LoraConfig(
        task_type=trial.task.peft_task(base.config.is_encoder_decoder),
        revision=commit,
        r=train.lora_r,
        lora_alpha=train.alpha,
        lora_dropout=train.lora_dropout,
        target_modules=names_or_pattern(train.target_modules),
        exclude_modules=frozen or None,
        use_rslora=train.use_rslora,
        use_dora=train.use_dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.modules()),
        trainable_token_indices=_token_rows(base, rows, train, whole),
        modules_to_save=whole or None,
    )
    if trial.strategy.zero_stage == 3:
        compat.read_token_rows_with(_gathered_rows)
    set_seed(trial.seed)
    tuned = get_peft_model(base, config, autocast_adapter_dtype=trial.trained_dtype == "fp32")
    compat.fill_empty_token_rows(tuned)
    for parameter in tuned.parameters() if whole and trial.trained_dtype == "fp32" else ():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return tuned


def _gathered_rows(weight: Any, rows: list[int]) -> torch.Tensor:
    with gathered([weight], partitioned=True):
        return weight[rows].clone()


def _token_rows(base: Any, ids: list[int], train: Train, whole: Sequence[str]) -> dict[str, list[int]] | None:
    """Only these tokens' rows train: in the output layer too, unless it shares the input's.

    PEFT cannot do that in a layer that has an adapter, which then learns the tokens by itself.
    """
    if not ids:
        return None
    embeddings, head = base.get_input_embeddings(), base.get_output_embeddings()
    wanted = names_or_pattern(train.target_modules)
    names = {layer: name for name, layer in base.named_modules() if layer in (embeddings, head)}
    patterns = target_patterns(wanted).values() if wanted != "all-linear" else ()
    free = [layer for layer, name in names.items() if not any(re.fullmatch(pattern, name) for pattern in patterns)]
    free = [layer for layer in free if not names[layer].endswith(tuple(whole))]
    if head is not None and head.weight is embeddings.weight and embeddings in free:
        free = [embeddings] if head in free else []
    return {names[layer]: ids for layer in free} or None
