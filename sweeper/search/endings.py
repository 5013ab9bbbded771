"""A trial that was cut off while it saved the best score gets to its end again, whatever is left of the budget."""

from collections.abc import Sequence

from sweeper.search.trials import Context, Past, held_cost
from sweeper.spec.budget import ROUNDING
from sweeper.spec.limits import breach
from sweeper.spec.settings import Spec


def is_owed_its_end(spec: Spec, trial: Past, trials: Sequence[Past], context: Context) -> bool:
    """Holds until the trial is back where it was cut off, or a complete trial is at least as good."""
    ending = next((span.unsaved_end for span in reversed(trial.spans) if span.unsaved_end), None)
    if ending is None:
        return False
    if trial.state == "running" and trial.progress - trial.may_redo >= ending.progress - ROUNDING:
        return False
    scores = ending.evaluation.scores
    if breach(spec.sweep.limits, scores, context.untuned.get(trial.variant)):
        return False
    cost, _ = spec.objective.rank(scores)
    rivals = [held_cost(spec, other) for other in trials if other.state == "complete"]
    return all(rival is None or cost < rival for rival in rivals)
