"""The winner's scores on the test set, as every view gives them."""

from typing import Any

from sweeper.spec.metrics import Objective
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord
from sweeper.store.views import held_out_scores
from sweeper.wording import gain_text

CHOSEN_BY_EVAL = "The winner was chosen by its scores on the eval set, so they flatter it."


def objective_on_test(spec: Spec) -> Objective:
    """The study's own, unless that is a loss on another set."""
    if spec.sweep.metric in spec.measures_of("data"):
        return Objective("eval_loss", "minimize")
    return spec.objective


def fields_of(study: StudyRecord, number: int) -> dict[str, Any] | None:
    """What `best --json` has under `test`."""
    scores = held_out_scores(study, number)
    if scores is None:
        return None
    return {name: getattr(scores, name) for name in ("examples", "metrics", "baseline", "gain_interval")}


def heading(test: dict[str, Any]) -> str:
    return f"On the test set ({test['examples']:,} examples), by which nothing was chosen"


def gain_lines(spec: Spec, test: dict[str, Any]) -> list[str]:
    objective = objective_on_test(spec)
    own = test["metrics"].get(objective.metric)
    untuned = test["baseline"].get(objective.metric)
    if own is None or untuned is None:
        return []
    gain = gain_text(objective.cost(untuned - own), test["gain_interval"])
    return [f"Gain in {objective.metric} over the untuned model, on the test set: {gain}"]
