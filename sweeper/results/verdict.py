"""The verdict on a study: its winner, and how far to believe it.

`judging.py` reaches it, `sentences.py` puts it in words, and `to_json` gives what `best --json` shows.
"""

from dataclasses import dataclass
from typing import Any

from sweeper.protocol.keys import Keyed
from sweeper.protocol.messages import State
from sweeper.results.classes import ClassReport
from sweeper.store.records import Confirmation, HeldOutScores

_SHOWN_OF_TEST = ("examples", "metrics", "baseline", "gain_interval")


@dataclass(frozen=True, kw_only=True)
class VariantStanding(Keyed, keys="variant:label trials best value past_limit tied baseline parameters fault"):
    """Says how one variant did at its own best."""

    label: str
    trials: int  # how many it has
    best: int | None = None  # the number of its best complete trial
    value: float | None = None  # that trial's score
    past_limit: str | None = None  # why that trial cannot win
    tied: bool | None = None  # with the winner, if that is known
    baseline: dict[str, float] | None  # its untuned model's scores
    parameters: int | None  # its model's
    fault: str | None  # why it gets no new trials


@dataclass(frozen=True, kw_only=True)
class ReferenceTrial(Keyed, keys="trial:number state value gain gain_interval"):
    """Compares the winner with the recipe that the user began with. Only a complete trial has a score."""

    number: int
    state: State
    value: float | None = None
    gain: float | None = None  # the winner's, over it
    gain_interval: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Verdict(
    Keyed,
    keys="metric test baseline gain gain_interval loss_gain_interval tied compared examples examples_needed "
    "loss_winner winner pareto variants reference warnings confirmation classes",
):
    """Holds all that a view says of the winner. Trials are given by their numbers."""

    winner: int
    metric: str
    warnings: list[str]
    classes: ClassReport | None  # for a classifier

    # The winner against its untuned model.
    baseline: dict[str, float] | None  # the untuned model's scores on the eval set
    gain: float | None  # in `metric`; above 0 is better
    gain_interval: list[float] | None
    loss_gain_interval: list[float] | None  # in `eval_loss`, where `metric` is the loss or the perplexity
    test: HeldOutScores | None

    # The winner against the other trials.
    tied: list[int] | None  # those that cannot be told from it, if that is known
    compared: int  # how many trials were resampled together
    examples: int | None  # how many eval examples `metric` is measured on
    examples_needed: int | None  # how many it would take to tell half of the tied trials from it
    loss_winner: int | None  # the trial that the loss would have chosen, if that is another
    pareto: list[int]
    variants: list[VariantStanding]  # best first; none for a plain study
    reference: ReferenceTrial | None
    confirmation: Confirmation | None  # as much as its seeds support

    def to_json(self) -> dict[str, Any]:
        body = super().to_json()
        body["variants"] = [standing.to_json() for standing in self.variants]
        body |= self.classes.to_json() if self.classes else {"confusions": None, "never_predicted": None}
        if self.test:
            scores = self.test.to_json()
            body["test"] = {key: scores[key] for key in _SHOWN_OF_TEST}
        if self.reference:
            body["reference"] = self.reference.to_json()
        if self.confirmation:
            body["confirmation"] = self.confirmation.to_json()
        return body
