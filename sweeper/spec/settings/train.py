"""The `train` section: the hyperparameters."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from sweeper.spec.objectives import OBJECTIVES, SFT, SPECIFIC_SETTINGS, TrainingObjective
from sweeper.spec.values import Count, Number, Positive, Section, Text, Texts, Whole, either
from sweeper.spec.variants import LORA_SETTINGS


def _pattern(value: str | list[str]) -> str | list[str]:
    if isinstance(value, str):
        try:
            re.compile(value)
        except re.error as error:
            raise ValueError(f"must be a list of names or a regular expression ({error})") from None
    return value


def names_or_pattern(target_modules: str | list[str]) -> str | list[str]:
    """Turns a bare name into a list of one. Any other text is `all-linear` or a regular expression."""
    if target_modules == ["all-linear"]:
        return "all-linear"
    if isinstance(target_modules, str) and target_modules.isidentifier():
        return [target_modules]
    return target_modules


def target_patterns(wanted: str | list[str]) -> dict[str, str]:
    """Returns, for each entry of `target_modules`, the regular expression that its layers' paths match."""
    wanted = names_or_pattern(wanted)
    if wanted == "all-linear":
        return {"all-linear": ".*"}
    if isinstance(wanted, str):
        return {wanted: wanted}
    return {name: rf"(.*\.)?{re.escape(name)}" for name in wanted}


def alpha_of(lora_alpha: float | str, rank: int) -> float:
    """Returns LoRA's alpha as a number, also where it is written as a multiple of the rank, such as `2r`."""
    if not isinstance(lora_alpha, str):
        return lora_alpha
    multiple = float(lora_alpha.removesuffix("r") or 1)
    return multiple * rank


class Train(Section):
    objective: Literal[tuple(OBJECTIVES)] = SFT.name  # type: ignore[valid-type]
    """What the model is [trained for](objectives.md). It cannot be searched."""
    method: Literal["lora", "full"] = "lora"
    """`lora` trains adapters, which is QLoRA on a quantised model. `full` fine-tunes every weight."""
    learning_rate: Positive = 3e-4
    """The peak learning rate. For full fine-tuning the default is a tenth of this, and
    [each objective](objectives.md) has its own."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    """Weight decay, which is not applied to biases and norms."""
    batch_size: Count = 16
    """The global batch size: the examples in one optimiser step, over all ranks. Gradient accumulation follows
    from it."""
    epochs: Positive = 1.0
    """Passes over the training data. It may be fractional."""
    max_steps: Count | None = None
    """Optimiser steps, in place of `epochs`."""
    lora_r: Count = 16
    """The LoRA rank."""
    lora_alpha: Annotated[
        Count | Positive | Annotated[str, Field(pattern=r"^(\d*\.?\d*[1-9]\d*\.?\d*)?r$")],
        either("a positive number, or a multiple of the rank such as 2r"),
    ] = 32
    """LoRA's alpha: a number, or tied to the rank: `2r`."""
    lora_dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapters' input."""
    target_modules: Annotated[
        Text | Annotated[list[Text], Field(min_length=1)],
        either("all-linear, a list of names, or a regular expression"),
        AfterValidator(_pattern),
    ] = "all-linear"
    """The layers that get adapters: `all-linear`, a list of names, or a regular expression that matches whole module
    paths."""
    modules_to_save: Texts = Field(default=[])
    """Layers that train whole beside the adapters, such as `[embed_tokens, lm_head]`. They are not quantised."""
    use_rslora: bool = False
    """Rank-stabilised LoRA (rsLoRA): scale by alpha over the square root of the rank."""
    use_dora: bool = False
    """DoRA: learn each weight's magnitude apart from its direction."""
    optimizer: Literal[
        "adamw_torch_fused", "adamw_torch", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "adafactor", "sgd"
    ] = "adamw_torch_fused"
    """The optimiser, as transformers names it. Sharded strategies take only the first two."""
    lr_scheduler: Literal["cosine", "linear", "constant", "constant_with_warmup", "inverse_sqrt"] = "cosine"
    """The learning rate schedule, as transformers names it. `constant` has no warm-up."""
    warmup_ratio: Annotated[Number, Field(ge=0, lt=1)] = 0.05
    """The share of the steps that warm up, rounded up, but never all of them."""
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1.0
    """The norm at which gradients are clipped. 0 turns gradient clipping off."""
    neftune_noise_alpha: Annotated[Number, Field(ge=0)] | None = None
    """NEFTune's noise on the embeddings, such as 5. Its size depends on a padded batch's length, so such a trial is
    not packed, and its weights depend on the layout."""
    beta: Annotated[Number, Field(ge=0)] = 0.1
    """For `dpo`, how closely to keep to the untuned model. For `orpo`, the weight of the odds ratio. For `grpo`, the
    weight of the KL divergence from the untuned model, and there the default is 0."""
    dpo_loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """The loss of `dpo`, as TRL names it."""
    rewards: dict[Text, Number] = Field(default={})
    """For `grpo`, the metrics that [reward an answer](rewards.md), with their weights: `{solved: 1, tidy: 0.2}`. The
    default is `sweep.metric` alone."""
    group_size: Annotated[Whole, Field(ge=2)] = 8
    """For `grpo`, how many answers are sampled for each prompt. `batch_size` counts the prompts."""
    temperature: Positive = 1.0
    """For `grpo`, the temperature of the sampled answers. Evaluations are greedy."""
    grpo_loss: Literal["dapo", "dr_grpo"] = "dapo"
    """The loss of `grpo`, as TRL names it."""
    class_weights: Literal["none", "balanced"] = "none"
    """For `classification` and `multilabel`, `balanced` makes [rare labels](classifiers.md#rare-classes) count as much
    as common ones in the training loss. It never weights `eval_loss`."""

    @property
    def task(self) -> TrainingObjective:
        return OBJECTIVES[self.objective]

    @property
    def examples_per_step(self) -> int:
        """Returns what a step has to divide among ranks and micro-batches. For `grpo` that is its sampled answers."""
        if self.task.learns_from_rewards:
            return self.batch_size * self.group_size
        return self.batch_size

    def epochs_of(self, examples: int) -> float:
        """Returns how many passes a trial makes over so many training examples."""
        if not self.max_steps:
            return self.epochs
        steps_per_epoch = math.ceil(examples / self.batch_size)
        return self.max_steps / steps_per_epoch

    def in_effect(self) -> dict[str, Any]:
        """Returns the hyperparameters, without those that the objective or the method does not use."""
        unused = set(SPECIFIC_SETTINGS) - set(self.task.settings)
        if self.method == "full":
            unused.update(LORA_SETTINGS)
        return self.model_dump(exclude=unused)

    @property
    def alpha(self) -> float:
        return alpha_of(self.lora_alpha, self.lora_r)
