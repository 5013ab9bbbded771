"""What a model can be trained for. Each one's loss is in `training/objectives/`, in the module of its name."""

from dataclasses import dataclass
from typing import Literal

RowKind = Literal["completions", "pairs", "labels"]
# The values of `data.format` for each kind of row.
FORMATS: dict[RowKind, tuple[str, ...]] = {
    "completions": ("text", "completion", "alpaca", "chat", "bare"),
    "pairs": ("preference", "alpaca", "chat", "bare"),
    "labels": ("classification",),
}


@dataclass(frozen=True)
class TrainingObjective:
    name: str
    rows: RowKind
    learning_rates: tuple[float, float]  # the defaults, for LoRA and for full tuning
    default_metric: str = "eval_loss"
    metrics: tuple[str, ...] = ()  # what it reports beside the loss
    settings: tuple[str, ...] = ()  # those of `train` that not every objective has
    has_head: bool = False  # it scores a whole text, and generates none
    needs_reference: bool = False  # its scores are changes from the untuned model's

    @property
    def sequences(self) -> int:
        """In an example."""
        return 2 if self.rows == "pairs" else 1

    def learning_rate(self, method: str) -> float:
        return self.learning_rates[method == "full"]

    def head(self, encoder_decoder: bool) -> str:
        """The X of `AutoModelForX`."""
        return "SequenceClassification" if self.has_head else "Seq2SeqLM" if encoder_decoder else "CausalLM"

    def peft_task(self, encoder_decoder: bool) -> str:
        return "SEQ_CLS" if self.has_head else "SEQ_2_SEQ_LM" if encoder_decoder else "CAUSAL_LM"

    def logit_share(self, target_share: float) -> float:
        """The share of the tokens that reach the output layer, from that of the eval loss's targets."""
        return 0.0 if self.has_head else 1.0 if self.name == "orpo" else min(1.0, self.sequences * target_share)


_GAINS = ("preference_accuracy", "preference_margin")
SFT = TrainingObjective("sft", "completions", (3e-4, 3e-5), metrics=("bits_per_byte",))
_ALL = (
    SFT,
    TrainingObjective("dpo", "pairs", (1e-4, 1e-6), _GAINS[0], _GAINS, ("beta", "dpo_loss"), needs_reference=True),
    TrainingObjective("orpo", "pairs", (3e-4, 8e-6), _GAINS[0], _GAINS, ("beta",), needs_reference=True),
    TrainingObjective("reward", "pairs", (1e-4, 1e-5), metrics=_GAINS[:1], has_head=True),
    TrainingObjective("classification", "labels", (4e-4, 4e-5), metrics=("accuracy", "macro_f1"), has_head=True),
)
OBJECTIVES = {objective.name: objective for objective in _ALL}
OWN_SETTINGS = tuple(dict.fromkeys(name for objective in _ALL for name in objective.settings))
