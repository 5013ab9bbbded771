"""Puts a verdict in words, for the terminal, the report and the model card."""

from collections.abc import Sequence

from sweeper.results import confirmation
from sweeper.results.confirmation import trials_text
from sweeper.results.pairing import FEWEST_PROMPTS
from sweeper.results.verdict import VariantStanding, Verdict
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import scores_of
from sweeper.wording import gain_text, score_text

_MOST_OF_FRONT = 12


def sentences(spec: Spec, verdict: Verdict, loss: float | None, *, with_variants: bool = True) -> list[str]:
    """Returns the verdict on the eval set, without its warnings. `loss` is the winner's."""
    lines = _about_gain(verdict, loss)
    if spec.kind.knows_training:
        lines.append(_chosen_by_eval(verdict))
    lines += _about_reference(verdict)
    if with_variants:
        lines += _about_variants(verdict)
    if verdict.confirmation:
        is_test_shown = verdict.test is not None
        return lines + confirmation.sentences(verdict.confirmation, verdict.metric, is_test_shown)
    lines += _about_ties(verdict)
    if spec.search:
        lines += _about_eval_size(spec, verdict)
    if spec.search and verdict.metric == spec.sweep.metric:
        lines.append("Each trial ran on one seed. sweeper confirm retrains the best ones on more.")
    return lines


def front_lines(study: StudyRecord, front: Sequence[TrialRecord]) -> list[str]:
    """Lists the trials of the Pareto front, if the study has more than one objective."""
    names = [objective.metric for objective in study.spec.objectives]
    if len(names) < 2:
        return []
    numbers = [trial.number for trial in front]
    lines = [f"No other trial is as good on all of {', '.join(names)} as {trials_text(numbers)}:"]
    for trial in front[:_MOST_OF_FRONT]:
        scores = ", ".join(f"{name} {score_text(scores_of(trial).get(name))}" for name in names)
        lines.append(f"  trial {trial.number}: {scores}")
    return lines


def _about_gain(verdict: Verdict, loss: float | None) -> list[str]:
    if verdict.loss_gain_interval and verdict.baseline and loss is not None:
        gain = verdict.baseline["eval_loss"] - loss
        return [f"Gain in eval_loss over the untuned model: {gain_text(gain, verdict.loss_gain_interval)}"]
    if verdict.gain is None:
        return []
    return [f"Gain in {verdict.metric} over the untuned model: {gain_text(verdict.gain, verdict.gain_interval)}"]


def _chosen_by_eval(verdict: Verdict) -> str:
    line = "The winner was chosen by its scores on the eval set, so they flatter it."
    if verdict.test is None:
        line += " It has no score on a test set."
    return line


def _about_reference(verdict: Verdict) -> list[str]:
    reference = verdict.reference
    if reference is None:
        return []
    subject = f"The recipe that you began with, trial {reference.number},"
    if reference.gain is None:
        return [f"{subject} is {reference.state}, and has no score."]
    if reference.number == verdict.winner:
        return [f"{subject} is the winner."]
    gain = f"The winner gains {score_text(reference.gain)} over it"
    if reference.gain_interval:
        low, high = map(score_text, reference.gain_interval)
        gain += f" (95% interval {low} to {high})"
    return [f"{subject} has {verdict.metric} {score_text(reference.value)}. {gain}."]


def _about_variants(verdict: Verdict) -> list[str]:
    if not verdict.variants:
        return []
    lines = ["Each variant at its own best:"]
    for standing in verdict.variants:
        lines.append(f"  {standing.label}: {_how_it_did(standing, verdict)}")
    return lines


def _how_it_did(standing: VariantStanding, verdict: Verdict) -> str:
    untuned = ""
    if standing.baseline:
        untuned = f" (untuned: {score_text(standing.baseline.get(verdict.metric))})"
    if standing.best is None:
        if standing.fault:
            return f"left out: {standing.fault.splitlines()[0]}"
        return f"no complete trial among its {standing.trials}{untuned}"

    score = f"{verdict.metric} {score_text(standing.value)}{untuned} in trial {standing.best}"
    if standing.best == verdict.winner:
        return f"{score}, the winner"
    if standing.past_limit:
        return f"{score}, past a limit"
    if standing.tied is None:
        return score
    if standing.tied:
        return f"{score}, tied with the winner"
    return f"{score}, clearly behind"


def _about_ties(verdict: Verdict) -> list[str]:
    if verdict.tied:
        return [f"On this eval set it cannot be told apart from {trials_text(verdict.tied)}."]
    if verdict.compared > 1:
        return ["On this eval set it is clearly ahead of the other complete trials."]
    return []


def _about_eval_size(spec: Spec, verdict: Verdict) -> list[str]:
    """Says so if the eval set is too small to tell the trials apart, and how large it would have to be."""
    count = verdict.examples
    subject = f"{count} eval examples"
    if verdict.metric in spec.measures_of("answers") and count == spec.sweep.generation.max_examples:
        subject += " (sweep.generation.max_examples)"
    start = f"{subject} are too few to tell trials apart"
    if verdict.tied and verdict.examples_needed:
        gaps = "that gap" if len(verdict.tied) == 1 else "half of those gaps"
        return [f"{start}: about {verdict.examples_needed:,} would show {gaps}, if real."]
    if count and not verdict.compared and count < 10 * FEWEST_PROMPTS:
        return [f"{start}: it takes {FEWEST_PROMPTS} distinct prompts for an interval, and about 100 for a useful one."]
    return []
