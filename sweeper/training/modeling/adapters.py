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
from sweeper.training.modeling.partitions import gathered, whole_size


def text_part(base: Any) -> str:
    """Returns a regular expression for the paths of the modules that text passes through."""
    if base.config.is_encoder_decoder or base.config.get_text_config() is base.config:
        return ".*"
    text_modules = (base.get_decoder(), base.get_output_embeddings())
    paths = [name for name, module in base.named_modules() if module in text_modules]
    paths += getattr(base, "head_modules", [])
    if "" in paths:  # the whole model is its own decoder
        return ".*"
    return rf"({'|'.join(map(re.escape, paths))})(\..*)?"


def frozen_modules(base: Any, trial: TrialSettings) -> str:
    """Returns a regular expression for the paths of the modules that must not train. It is empty if there are none."""
    patterns = []
    text = text_part(base)
    if text != ".*":  # modules that text never reaches would stall DDP
        patterns.append(f"(?!{text}$).*")
    if not trial.trains_base and names_or_pattern(trial.train.target_modules) == "all-linear":
        patterns += _layers_that_only_look_linear(base)
    return "|".join(dict.fromkeys(patterns))


def _layers_that_only_look_linear(base: Any) -> list[str]:
    patterns = []
    for name, module in base.named_modules():
        class_name = type(module).__name__
        path = re.sub(r"\d+", r"\\d+", re.escape(name))
        if "Router" in class_name and isinstance(module, torch.nn.Linear):  # it returns the chosen experts too
            patterns.append(path)
        elif re.search("Mamba|Mixer", class_name) and hasattr(module, "conv1d"):  # its kernel reads that weight itself
            patterns.append(rf"{path}\.out_proj")
    return patterns


def make_trainable(
    base: Any,
    trial: TrialSettings,
    token_ids: list[int],
    commit: str | None,
    frozen: str,
    whole_modules: Sequence[str] = (),
) -> Any:
    """Returns the model to train. Beside the adapters, the embeddings of `token_ids` train, and the `whole_modules`.

    `frozen` is from `frozen_modules`.
    """
    if trial.trains_base:
        for name, parameter in base.named_parameters():
            if re.fullmatch(frozen, name):
                parameter.requires_grad = False
        return base
    train = trial.train
    whole_modules = list(dict.fromkeys([*getattr(base, "head_modules", ()), *whole_modules, *train.modules_to_save]))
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
        trainable_token_indices=_trainable_tokens(base, token_ids, train, whole_modules),
        modules_to_save=whole_modules or None,
    )
    return _add_adapters(base, config, trial)


def _add_adapters(base: Any, config: LoraConfig, trial: TrialSettings) -> Any:
    if trial.strategy.zero_stage == 3:
        compat.read_token_rows_with(_gathered_rows)
    set_seed(trial.seed)
    in_fp32 = trial.trained_dtype == "fp32"
    model = get_peft_model(base, config, autocast_adapter_dtype=in_fp32)
    compat.fill_empty_token_rows(model)
    if in_fp32 and config.modules_to_save:  # PEFT has cast only the adapters
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    return model


def trainable(module: Any) -> list[torch.Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def count_trainable(model: Any) -> int:
    return sum(map(whole_size, trainable(model)))


def _gathered_rows(weight: Any, rows: list[int]) -> torch.Tensor:
    with gathered([weight], partitioned=True):
        return weight[rows].clone()


def _trainable_tokens(
    base: Any, token_ids: list[int], train: Train, whole_modules: Sequence[str]
) -> dict[str, list[int]] | None:
    """Returns, by layer, the rows that train alone: in the output layer too, unless it shares the input's.

    PEFT cannot do that in a layer that has an adapter or trains whole, which then learns the tokens by itself.
    """
    if not token_ids:
        return None
    embeddings = base.get_input_embeddings()
    output_layer = base.get_output_embeddings()
    paths = {layer: path for path, layer in base.named_modules() if layer in (embeddings, output_layer)}
    layers = [layer for layer, path in paths.items() if not _trains_anyway(path, train, whole_modules)]
    is_tied = output_layer is not None and output_layer.weight is embeddings.weight
    if is_tied and embeddings in layers:
        if output_layer not in layers:
            return None
        layers = [embeddings]
    return {paths[layer]: token_ids for layer in layers} or None


def _trains_anyway(path: str, train: Train, whole_modules: Sequence[str]) -> bool:
    if path.endswith(tuple(whole_modules)):
        return True
    targets = names_or_pattern(train.target_modules)
    if targets == "all-linear":  # it leaves out the embeddings and the output layer
        return False
    return any(re.fullmatch(pattern, path) for pattern in target_patterns(targets).values())
