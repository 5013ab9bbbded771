"""What a model can be trained for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingObjective:
    module: str  # its loss: see `training/objectives/`
    formats: tuple[str, ...]  # of the rows that it takes
    default_metric: str
    heads: tuple[str, str]  # the X of `AutoModelForX`, for a causal model and for an encoder-decoder
    peft_tasks: tuple[str, str]  # likewise


SFT = TrainingObjective(
    "sweeper.training.objectives.sft", ("text", "completion", "alpaca", "chat"), "eval_loss",
    heads=("CausalLM", "Seq2SeqLM"), peft_tasks=("CAUSAL_LM", "SEQ_2_SEQ_LM"),
)  # fmt: skip
