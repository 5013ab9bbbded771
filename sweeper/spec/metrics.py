"""The built-in metrics, and which way a score is better. Nobody else handles a sign."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

_LOWER_IS_BETTER = re.compile(r"loss|perplexity|error|(^|[_/])(ppl|nll|wer|cer|r?mse|mae)($|[_/])")
_HIGHER_IS_BETTER = re.compile(r"accuracy|rouge|bleu|exact_match|reward|precision|recall|(^|[_/])(acc|f1|auc)($|[_/])")


@dataclass(frozen=True)
class Metric:
    """Describes a built-in metric. Its functions are in `sweeper.metrics`, and are named here as `module:name`."""

    direction: Literal["minimize", "maximize"]
    # The eval set's losses, generated answers, a set of its own, or what a training objective finds for each example.
    needs: Literal["losses", "answers", "data", "outputs"]
    # Takes `completions` and `references`. Gives each example a score or, beside `total`, a row of counts.
    per_example: str | None = None
    # Takes such rows, summed, and gives the score. Without it, the score is the examples' mean.
    total: str | None = None
    tally: str | None = None  # makes those counts of each model's rows, which are stored in another form
    needs_references: bool = True
    runs_apart: bool = False  # an answer could keep it busy for ever, so it gets a process, as a scorer does


METRICS = {
    "eval_loss": Metric("minimize", "losses", total="loss:per_target"),
    "perplexity": Metric("minimize", "losses", total="loss:perplexity"),
    "loss": Metric("minimize", "data", total="loss:per_target"),
    "exact_match": Metric("maximize", "answers", per_example="text:exact_match"),
    "token_f1": Metric("maximize", "answers", per_example="text:token_f1"),
    "rouge1": Metric("maximize", "answers", per_example="text:rouge1"),
    "rouge2": Metric("maximize", "answers", per_example="text:rouge2"),
    "rougeL": Metric("maximize", "answers", per_example="text:rouge_l"),
    "bleu": Metric("maximize", "answers", per_example="corpus:bleu_counts", total="corpus:bleu"),
    "chrf": Metric("maximize", "answers", per_example="corpus:chrf_counts", total="corpus:chrf"),
    "json_valid": Metric("maximize", "answers", per_example="text:json_valid", needs_references=False),
    "math": Metric("maximize", "answers", per_example="mathematics:same_answer", runs_apart=True),
    "bits_per_byte": Metric("minimize", "outputs", total="loss:per_target"),
    "preference_accuracy": Metric("maximize", "outputs"),
    "preference_margin": Metric("maximize", "outputs"),
    "accuracy": Metric("maximize", "outputs"),
    "macro_f1": Metric("maximize", "outputs", total="labels:macro_f1", tally="labels:tallies"),
    "micro_f1": Metric("maximize", "outputs", total="labels:micro_f1"),
    "mae": Metric("minimize", "outputs"),
    "rmse": Metric("minimize", "outputs", total="regression:rmse"),
    "spearman": Metric("maximize", "outputs", total="regression:correlation", tally="regression:rank_moments"),
}
LOSS_METRICS = tuple(name for name, metric in METRICS.items() if metric.needs == "losses")
PER_TOKEN = (*LOSS_METRICS, "loss")
KINDS = tuple(name for name, metric in METRICS.items() if metric.needs in ("answers", "data"))  # for `metrics`
# An objective among these that is not under `metrics` brings the others along.
REPORTED_TOGETHER = ("rouge1", "rouge2", "rougeL", "exact_match")
# These stand beside the metrics in a curve's points and in a run's summary.
RESERVED_NAMES = (
    *LOSS_METRICS, "progress", "examples_seen", "train_loss", "learning_rate", "train_learning_rate", "grad_norm",
    "tokens_per_second", "raw_tokens_per_second", "peak_memory_bytes", "trial", "number", "state", "params", "value",
    "metrics", "history", "weights", "error", "reason", "seconds", "selected_at",
)  # fmt: skip


def direction_of(name: str) -> str | None:
    """Returns `minimize` or `maximize`. A script's metric goes by the words in its name: None if they do not tell."""
    if name in METRICS:
        return METRICS[name].direction
    says_lower = _LOWER_IS_BETTER.search(name.lower())
    says_higher = _HIGHER_IS_BETTER.search(name.lower())
    if says_lower and not says_higher:
        return "minimize"
    if says_higher and not says_lower:
        return "maximize"
    return None


def dominates(costs: Sequence[float], others: Sequence[float]) -> bool:
    """Tells whether `costs` is nowhere higher than `others`, and somewhere lower."""
    return all(map(operator.le, costs, others)) and any(map(operator.lt, costs, others))


@dataclass(frozen=True)
class Objective:
    """Names a metric that a study ranks its trials by, and which way is better."""

    metric: str
    direction: str

    def cost(self, score: float) -> float:
        """Returns the score, signed so that lower is better."""
        return -score if self.direction == "maximize" else score

    def score(self, cost: float) -> float:
        """Returns the score that has this cost."""
        return self.cost(cost)  # a change of sign undoes itself

    def better(self, score: float, other: float) -> bool:
        return self.cost(score) < self.cost(other)

    def rank(self, scores: Mapping[str, Any]) -> tuple[float, float]:
        """Returns a sort key, lowest for the best.

        Equal scores, as of a metric that is still at zero, are told apart by the loss.
        """
        score = scores.get(self.metric)
        loss = scores.get("eval_loss")
        if loss is None:
            loss = math.inf
        if score is None:
            return math.inf, loss
        return self.cost(score), loss
