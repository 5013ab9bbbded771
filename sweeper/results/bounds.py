"""The values that a metric can take. No interval that is shown reaches beyond them."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sweeper.spec.metrics import LOSS_METRICS
from sweeper.spec.settings import Spec


@dataclass(frozen=True)
class Bounds:
    low: float = -math.inf
    high: float = math.inf

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def of_a_gain(self) -> "Bounds":
        """Returns the bounds of a gain. Both of its scores are estimates, so either may truly lie at either end."""
        return Bounds(-self.width, self.width)

    def hold(self, scores: Collection[float]) -> bool:
        return all(self.low <= score <= self.high for score in scores)

    def clipped(self, interval: Sequence[float]) -> tuple[float, float]:
        """Cuts an interval to the bounds. The truth is within them, so this covers it whenever the whole one does."""
        low, high = (min(max(end, self.low), self.high) for end in interval)
        return low, high


UNKNOWN = Bounds()
SHARE = Bounds(0.0, 1.0)
PERCENT = Bounds(0.0, 100.0)
NOT_NEGATIVE = Bounds(0.0)
PERPLEXITY = Bounds(1.0)

BUILT_IN = {
    "eval_loss": NOT_NEGATIVE,
    "perplexity": PERPLEXITY,
    "loss": NOT_NEGATIVE,
    "bits_per_byte": NOT_NEGATIVE,
    "exact_match": SHARE,
    "token_f1": SHARE,
    "rouge1": SHARE,
    "rouge2": SHARE,
    "rougeL": SHARE,
    "json_valid": SHARE,
    "math": SHARE,
    "preference_accuracy": SHARE,
    "accuracy": SHARE,
    "macro_f1": SHARE,
    "micro_f1": SHARE,
    "mae": NOT_NEGATIVE,
    "rmse": NOT_NEGATIVE,
    "spearman": Bounds(-1.0, 1.0),
    "bleu": PERCENT,
    "chrf": PERCENT,
    "preference_margin": UNKNOWN,
}
# By the words that end the name of a user's own metric: the bounds that it may have, narrowest first.
_BY_NAME = {
    r"(accuracy|acc|f1|auc|precision|recall)(_(macro|micro|weighted|score))?": (SHARE, PERCENT),
    r"exact_match|rouge(\d|l|lsum)?|bleu|chrf": (SHARE, PERCENT),
    r"perplexity|ppl": (PERPLEXITY,),
    r"loss|error|nll|wer|cer|r?mse|mae": (NOT_NEGATIVE,),
}


def of_built_in(spec: Spec, metric: str) -> Bounds:
    """Returns a built-in metric's bounds. They are unknown for one that a script or a scorer computes."""
    kind = _built_in_kind(spec, metric)
    if kind is None:
        return UNKNOWN
    return BUILT_IN.get(kind, UNKNOWN)


def of_metric(spec: Spec, metric: str, scores: Collection[float], example_scores: Collection[float] = ()) -> Bounds:
    """Returns any metric's bounds.

    A user's own metric is a share if each example scored 0 or 1. Else its name tells, unless a score belies it.
    """
    if _built_in_kind(spec, metric):
        return of_built_in(spec, metric)
    if set(example_scores) == {0, 1} and SHARE.hold(scores):
        return SHARE
    for words, candidates in _BY_NAME.items():
        if re.search(rf"(^|[\W_])({words})$", metric.lower()):
            return next((bounds for bounds in candidates if bounds.hold(scores)), UNKNOWN)
    return UNKNOWN


def _built_in_kind(spec: Spec, metric: str) -> str | None:
    if spec.kind.knows_training and metric in LOSS_METRICS:
        return metric
    if metric in spec.measures:
        return spec.measures[metric].kind
    return None
