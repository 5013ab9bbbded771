"""The winner's scores on the test set, as every view words them."""

from sweeper.spec.metrics import Objective
from sweeper.spec.settings import Spec
from sweeper.store.records import HeldOutScores
from sweeper.wording import gain_text


def objective_on_test(spec: Spec) -> Objective:
    """Returns the study's objective, or the eval loss where that objective is a loss on another set."""
    if spec.sweep.metric in spec.measures_of("data"):
        return Objective("eval_loss", "minimize")
    return spec.objective


def heading(test: HeldOutScores) -> str:
    return f"On the test set ({test.examples:,} examples), by which nothing was chosen"


def gain_lines(spec: Spec, test: HeldOutScores) -> list[str]:
    """Returns a line on the gain over the untuned model, if both models have a score."""
    objective = objective_on_test(spec)
    tuned = test.metrics.get(objective.metric)
    untuned = test.baseline.get(objective.metric)
    if tuned is None or untuned is None:
        return []
    gain = gain_text(objective.cost(untuned - tuned), test.gain_interval)
    return [f"Gain in {objective.metric} over the untuned model, on the test set: {gain}"]
