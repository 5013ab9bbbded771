"""The built-in metrics, and which way a score is better. Nobody else handles a sign."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

_LOWER_IS_BETTER = re.compile(r"loss|perplexity|error|(^|[_/])(ppl|nll|wer|cer|r?mse|mae)($|[_/])")
_HIGHER_IS_BETTER = re.compile(r"accuracy|rouge|bleu|exact_match|reward|precision|recall|(^|[_/])(acc|f1|auc)($|[_/])")


@dataclass(frozen=True)
class Metric:
    direction: Literal["minimize", "maximize"]
    # From `losses`, the scorer takes each example's summed loss and their targets in all, and gives one number.
    # From `generations`, it takes `completions` and `references`, and gives a number for each, to be averaged.
    needs: Literal["losses", "generations"]
    scorer: str
    resampled: bool = False  # whether trials that are tied on the examples' losses are tied on this too


METRICS = {
    "eval_loss": Metric("minimize", "losses", "sweeper.metrics.loss:eval_loss", resampled=True),
    "perplexity": Metric("minimize", "losses", "sweeper.metrics.loss:perplexity", resampled=True),
    "rouge1": Metric("maximize", "generations", "sweeper.metrics.text:rouge1"),
    "rouge2": Metric("maximize", "generations", "sweeper.metrics.text:rouge2"),
    "rougeL": Metric("maximize", "generations", "sweeper.metrics.text:rouge_l"),
    "exact_match": Metric("maximize", "generations", "sweeper.metrics.text:exact_match"),
}


def scorers(needs: str) -> dict[str, Callable[..., Any]]:
    return {name: pkgutil.resolve_name(metric.scorer) for name, metric in METRICS.items() if metric.needs == needs}


def direction_of(name: str) -> str | None:
    """A script's own metric is judged by the words in its name. None where they do not tell."""
    if name in METRICS:
        return METRICS[name].direction
    lower, higher = _LOWER_IS_BETTER.search(name.lower()), _HIGHER_IS_BETTER.search(name.lower())
    return None if bool(lower) == bool(higher) else "minimize" if lower else "maximize"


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

    @property
    def needs_generations(self) -> bool:
        return self.metric in METRICS and METRICS[self.metric].needs == "generations"

    @property
    def is_resampled(self) -> bool:
        return self.metric in METRICS and METRICS[self.metric].resampled
