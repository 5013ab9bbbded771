"""The `train` section: the hyperparameters."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from sweeper.spec.objectives import OBJECTIVES, OWN_SETTINGS, SFT, TrainingObjective
from sweeper.spec.values import (
    Count,
    Number,
    Positive,
    Section,
    Text,
    Texts,
    either,
)
from sweeper.spec.variants import LORA_SETTINGS


def _pattern(value: str | list[str]) -> str | list[str]:
    if isinstance(value, str):
        try:
            re.compile(value)
        except re.error as error:
            raise ValueError(f"must be a list of names or a regular expression ({error})") from None
    return value


def names_or_pattern(target_modules: str | list[str]) -> str | list[str]:
    """A bare name stands for a list of one. Any other text is `all-linear` or a regular expression."""
    if target_modules == ["all-linear"]:
        return "all-linear"
    return [target_modules] if isinstance(target_modules, str) and target_modules.isidentifier() else target_modules


def target_patterns(wanted: str | list[str]) -> dict[str, str]:
    """For each entry of `target_modules`, the regular expression that its layers' paths match."""
    if isinstance(wanted := names_or_pattern(wanted), str):
        return {wanted: ".*" if wanted == "all-linear" else wanted}
    return {name: rf"(.*\.)?{re.escape(name)}" for name in wanted}


def alpha_of(lora_alpha: float | str, rank: int) -> float:
    return float(lora_alpha[:-1] or 1) * rank if isinstance(lora_alpha, str) else lora_alpha


class Train(Section):
    objective: Literal[tuple(OBJECTIVES)] = SFT.name  # type: ignore[valid-type]
    """What the model is [trained for](objectives.md). It cannot be searched."""
    method: Literal["lora", "full"] = "lora"
    """Train adapters, or every weight."""
    learning_rate: Positive = 3e-4
    """The schedule's peak. For full tuning the default is a tenth of this, and [each objective](objectives.md) has
    its own."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    """Not applied to biases and norms."""
    batch_size: Count = 16
    """Examples in one optimiser step, over all ranks."""
    epochs: Positive = 1.0
    """May be fractional."""
    max_steps: Count | None = None
    """Optimiser steps, in place of `epochs`."""
    lora_r: Count = 16
    """The adapters' rank."""
    lora_alpha: Annotated[
        Count | Positive | Annotated[str, Field(pattern=r"^(\d*\.?\d*[1-9]\d*\.?\d*)?r$")],
        either("a positive number, or a multiple of the rank such as 2r"),
    ] = 32
    """A number, or tied to the rank: `2r`."""
    lora_dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapters' input."""
    target_modules: Annotated[
        Text | Annotated[list[Text], Field(min_length=1)],
        either("all-linear, a list of names, or a regular expression"),
        AfterValidator(_pattern),
    ] = "all-linear"
    """`all-linear`, a list of names, or a regular expression that matches whole module paths."""
    modules_to_save: Texts = Field(default=[])
    """Layers that train whole beside the adapters, such as `[embed_tokens, lm_head]`. They are not quantised."""
    use_rslora: bool = False
    """Scale by alpha over the square root of the rank."""
    use_dora: bool = False
    """Learn each weight's magnitude apart from its direction."""
    optimizer: Literal[
        "adamw_torch_fused", "adamw_torch", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "adafactor", "sgd"
    ] = "adamw_torch_fused"
    """As transformers names it. Sharded strategies take only the first two."""
    lr_scheduler: Literal["cosine", "linear", "constant", "constant_with_warmup", "inverse_sqrt"] = "cosine"
    """As transformers names it. `constant` has no warm-up."""
    warmup_ratio: Annotated[Number, Field(ge=0, lt=1)] = 0.05
    """The share of the steps that warm up, rounded up, but never all of them."""
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1.0
    """0 turns clipping off."""
    neftune_noise_alpha: Annotated[Number, Field(ge=0)] | None = None
    """NEFTune's noise on the embeddings, such as 5. Its size depends on a padded batch's length, so such a trial is
    not packed, and its weights depend on the layout."""
    beta: Positive = 0.1
    """For `dpo`, how closely to keep to the untuned model. For `orpo`, the weight of the odds ratio."""
    dpo_loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """As TRL names it."""

    @property
    def task(self) -> TrainingObjective:
        return OBJECTIVES[self.objective]

    def epochs_of(self, examples: int) -> float:
        return self.max_steps / math.ceil(examples / self.batch_size) if self.max_steps else self.epochs

    def in_effect(self) -> dict[str, Any]:
        unused = {*OWN_SETTINGS, *(LORA_SETTINGS if self.method == "full" else ())} - {*self.task.settings}
        return self.model_dump(exclude=unused)

    @property
    def alpha(self) -> float:
        return alpha_of(self.lora_alpha, self.lora_r)
