"""What a model can be trained for. Each one's loss is in `training/objectives/`, in the module of its name."""

from dataclasses import dataclass
from typing import Literal

RowKind = Literal["completions", "pairs", "labels", "prompts"]
# The values of `data.format` for each kind of row.
FORMATS: dict[RowKind, tuple[str, ...]] = {
    "completions": ("text", "completion", "alpaca", "chat", "bare"),
    "pairs": ("preference", "alpaca", "chat", "bare"),
    "labels": ("classification",),
    "prompts": ("completion", "alpaca", "chat", "bare"),
}
REWARD = "reward"  # the metric that is the weighted sum of `train.rewards`
_PEFT_TASKS = {"SequenceClassification": "SEQ_CLS", "Seq2SeqLM": "SEQ_2_SEQ_LM", "CausalLM": "CAUSAL_LM"}


@dataclass(frozen=True)
class TrainingObjective:
    name: str
    rows: RowKind
    lora_learning_rate: float  # the default with `method: lora`
    full_learning_rate: float  # the default with `method: full`
    default_metric: str = "eval_loss"
    metrics: tuple[str, ...] = ()  # what it reports beside the loss
    settings: tuple[str, ...] = ()  # those of `train` that not every objective has
    has_head: bool = False  # it scores a whole text, and generates none
    problem_type: str | None = None  # what its labels are, as transformers names it
    needs_reference: bool = False  # its scores are changes from the untuned model's

    @property
    def learns_from_rewards(self) -> bool:
        """Tells whether it trains on its own sampled answers. The references' loss then says little of a model."""
        return self.rows == "prompts"

    @property
    def sequences(self) -> int:
        """Returns how many token sequences one example has."""
        return 2 if self.rows == "pairs" else 1

    def learning_rate(self, method: str) -> float:
        """Returns the default learning rate for a `train.method`."""
        if method == "full":
            return self.full_learning_rate
        return self.lora_learning_rate

    def head(self, encoder_decoder: bool) -> str:
        """Returns the X of `AutoModelForX`."""
        if self.has_head:
            return "SequenceClassification"
        if encoder_decoder:
            return "Seq2SeqLM"
        return "CausalLM"

    def peft_task(self, encoder_decoder: bool) -> str:
        """Returns PEFT's `task_type`."""
        return _PEFT_TASKS[self.head(encoder_decoder)]

    def logit_share(self, target_share: float) -> float:
        """Returns the share of the tokens that reach the output layer, given that of the eval loss's targets."""
        if self.has_head:
            return 0.0
        if self.name == "orpo":
            return 1.0
        return min(1.0, self.sequences * target_share)


SFT = TrainingObjective(
    name="sft",
    rows="completions",
    lora_learning_rate=3e-4,
    full_learning_rate=3e-5,
    metrics=("bits_per_byte",),
)
GRPO = TrainingObjective(
    name="grpo",
    rows="prompts",
    lora_learning_rate=2e-5,
    full_learning_rate=1e-6,
    default_metric=REWARD,
    metrics=(REWARD,),
    settings=("rewards", "group_size", "temperature", "beta", "grpo_loss"),
)
CLASSIFICATION = TrainingObjective(
    name="classification",
    rows="labels",
    lora_learning_rate=4e-4,
    full_learning_rate=4e-5,
    metrics=("accuracy", "macro_f1"),
    settings=("class_weights",),
    has_head=True,
    problem_type="single_label_classification",
)
MULTILABEL = TrainingObjective(
    name="multilabel",
    rows="labels",
    lora_learning_rate=4e-4,
    full_learning_rate=4e-5,
    metrics=("micro_f1", "macro_f1"),
    settings=("class_weights",),
    has_head=True,
    problem_type="multi_label_classification",
)
REGRESSION = TrainingObjective(
    name="regression",
    rows="labels",
    lora_learning_rate=4e-4,
    full_learning_rate=4e-5,
    metrics=("mae", "rmse", "spearman"),
    has_head=True,
    problem_type="regression",
)
_ALL = (
    SFT,
    TrainingObjective(
        name="dpo",
        rows="pairs",
        lora_learning_rate=1e-4,
        full_learning_rate=1e-6,
        default_metric="preference_accuracy",
        metrics=("preference_accuracy", "preference_margin"),
        settings=("beta", "dpo_loss"),
        needs_reference=True,
    ),
    TrainingObjective(
        name="orpo",
        rows="pairs",
        lora_learning_rate=3e-4,
        full_learning_rate=8e-6,
        default_metric="preference_accuracy",
        metrics=("preference_accuracy", "preference_margin"),
        settings=("beta",),
        needs_reference=True,
    ),
    TrainingObjective(
        name="reward",
        rows="pairs",
        lora_learning_rate=1e-4,
        full_learning_rate=1e-5,
        metrics=("preference_accuracy",),
        has_head=True,
    ),
    CLASSIFICATION,
    MULTILABEL,
    REGRESSION,
    GRPO,
)
OBJECTIVES = {objective.name: objective for objective in _ALL}
# The settings of `train` that only some objectives have.
SPECIFIC_SETTINGS = tuple(dict.fromkeys(name for objective in _ALL for name in objective.settings))
