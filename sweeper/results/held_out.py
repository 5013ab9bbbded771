"""The winner's scores on the test set, as every view words them."""

from collections.abc import Mapping

from sweeper.spec.metrics import Objective
from sweeper.spec.settings import Spec
from sweeper.store.records import HeldOutScores
from sweeper.wording import gain_text

Scores = Mapping[str, float | None]


def objective_on_test(spec: Spec) -> Objective:
    """Returns the study's objective, or the eval loss where that objective is a loss on another set."""
    if spec.sweep.metric in spec.measures_of("data"):
        return Objective("eval_loss", "minimize")
    return spec.objective


def heading(examples: int) -> str:
    return f"On the test set ({examples:,} examples), by which nothing was chosen"


def gain_lines(spec: Spec, test: HeldOutScores) -> list[str]:
    return gain_over_untuned(spec, test.metrics, test.baseline, test.gain_interval)


def gain_over_untuned(spec: Spec, tuned: Scores, untuned: Scores, interval: list[float] | None) -> list[str]:
    """Returns a line on the gain over the untuned model, if both models have a score."""
    gain = gain_on_test(spec, before=untuned, after=tuned)
    if gain is None:
        return []
    metric = objective_on_test(spec).metric
    return [f"Gain in {metric} over the untuned model, on the test set: {gain_text(gain, interval)}"]


def gain_on_test(spec: Spec, *, before: Scores, after: Scores) -> float | None:
    objective = objective_on_test(spec)
    old = before.get(objective.metric)
    new = after.get(objective.metric)
    if old is None or new is None:
        return None
    return objective.cost(old - new)
