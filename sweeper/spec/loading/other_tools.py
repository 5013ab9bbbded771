"""Recognises another tool's config by its keys."""

import shlex
from collections.abc import Mapping
from typing import Any

from sweeper.errors import InputError
from sweeper.spec.loading.document import Document

AXOLOTL = "Axolotl"
LLAMA_FACTORY = "LLaMA-Factory"
TRL = "TRL"
HANDBOOK = "the alignment handbook"
WANDB = "W&B Sweeps"

# A spec that is not misspelt throughout has one of these at its top level. Of the tools, only W&B has one: `command`.
_OURS = {"model", "data", "train", "search", "sweep", "command", "resources", "study"}
_TRAINER = {"model_name_or_path", "per_device_train_batch_size", "num_train_epochs", "lr_scheduler_type"}
# For each tool: the keys that tell it from the later ones, and those that bear it out.
_MARKS = {
    AXOLOTL: (
        {"base_model"},
        {"datasets", "pretraining_dataset", "micro_batch_size", "sequence_len", "num_epochs", "adapter"},
    ),
    HANDBOOK: ({"dataset_mixture", "dataset_mixer"}, _TRAINER),
    LLAMA_FACTORY: ({"stage", "finetuning_type", "cutoff_len", "dataset_dir", "dataset", "template"}, _TRAINER),
    TRL: ({"dataset_name", "datasets", "use_peft", "model_name_or_path"}, _TRAINER | {"dataset_name", "datasets"}),
}


def tool_of(values: Mapping[str, Any]) -> str | None:
    """Returns the tool whose config these values are, or None if they are no known tool's."""
    keys = set(values)
    if _is_wandb_sweep(values):
        return WANDB
    if keys & _OURS:
        return None
    for tool, (distinctive, supporting) in _MARKS.items():
        if keys & distinctive and len(keys & (distinctive | supporting)) > 1:
            return tool
    return None


def _is_wandb_sweep(values: Mapping[str, Any]) -> bool:
    keys = set(values)
    if keys & (_OURS - {"command"}):
        return False
    return len(keys & {"parameters", "method", "program"}) > 1


def refuse_other_config(document: Document) -> None:
    if tool := tool_of(document.values):
        file = shlex.quote(document.name) if document.origins else "FILE"
        outcome = "that runs the same sweep" if tool == WANDB else "whose first trial is that config"
        raise InputError(
            f"{document.name} is a config for {tool}, not a sweeper spec. "
            f"To make a spec {outcome}: sweeper init --from {file}"
        )
