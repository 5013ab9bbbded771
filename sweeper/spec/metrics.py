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
    """Its functions are in `sweeper.metrics`, as `module:name`."""

    direction: Literal["minimize", "maximize"]
    # The eval set's losses, generated answers, a set of its own, or what a training objective finds for each example.
    needs: Literal["losses", "answers", "data", "outputs"]
    # Takes `completions` and `references`. Gives a score for each or, beside `total`, a row of counts.
    per_example: str | None = None
    # Takes such rows, summed, and gives the score. Without it, the score is the examples' mean.
    total: str | None = None
    tally: str | None = None  # makes those counts of rows that are stored in a shorter form


METRICS = {
    "eval_loss": Metric("minimize", "losses", total="loss:per_target"),
    "perplexity": Metric("minimize", "losses", total="loss:perplexity"),
    "loss": Metric("minimize", "data", total="loss:per_target"),
    "exact_match": Metric("maximize", "answers", "text:exact_match"),
    "token_f1": Metric("maximize", "answers", "text:token_f1"),
    "rouge1": Metric("maximize", "answers", "text:rouge1"),
    "rouge2": Metric("maximize", "answers", "text:rouge2"),
    "rougeL": Metric("maximize", "answers", "text:rouge_l"),
    "bleu": Metric("maximize", "answers", "corpus:bleu_counts", "corpus:bleu"),
    "chrf": Metric("maximize", "answers", "corpus:chrf_counts", "corpus:chrf"),
    "json_valid": Metric("maximize", "answers", "text:json_valid"),
    "bits_per_byte": Metric("minimize", "outputs", total="loss:per_target"),
    "preference_accuracy": Metric("maximize", "outputs"),
    "preference_margin": Metric("maximize", "outputs"),
    "accuracy": Metric("maximize", "outputs"),
    "macro_f1": Metric("maximize", "outputs", total="labels:macro_f1", tally="labels:tallies"),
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
    """A script's own metric is judged by the words in its name. None where they do not tell."""
    if name in METRICS:
        return METRICS[name].direction
    lower, higher = _LOWER_IS_BETTER.search(name.lower()), _HIGHER_IS_BETTER.search(name.lower())
    return None if bool(lower) == bool(higher) else "minimize" if lower else "maximize"


def dominates(costs: Sequence[float], others: Sequence[float]) -> bool:
    return all(map(operator.le, costs, others)) and any(map(operator.lt, costs, others))


@dataclass(frozen=True)
class Objective:
    """The metric that a study ranks its trials by."""

    metric: str
    direction: str

    def cost(self, score: float) -> float:
        """The score, signed so that lower is better."""
        return -score if self.direction == "maximize" else score

    score = cost  # and back

    def better(self, score: float, other: float) -> bool:
        return self.cost(score) < self.cost(other)

    def rank(self, scores: Mapping[str, Any]) -> tuple[float, float]:
        """Lower is better. Equal scores, as of a metric that is still at zero, are told apart by the loss."""
        own, loss = scores.get(self.metric), scores.get("eval_loss")
        return math.inf if own is None else self.cost(own), math.inf if loss is None else loss
