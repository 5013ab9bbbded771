"""The winner, and how far to believe it."""

import math
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sweeper.results import advice, alternatives, bounds, confirmation, data_warnings, held_out
from sweeper.results.pairing import FEWEST_PROMPTS, StoredModel, groups_of, in_its_unit, resampled
from sweeper.search.trials import scored_points
from sweeper.spec.metrics import LOSS_METRICS
from sweeper.spec.settings import Spec
from sweeper.store.answers import examples_of
from sweeper.store.records import Confirmation, StudyRecord, TrialRecord
from sweeper.store.studies import StudyReader
from sweeper.store.views import confirmation_of, contenders, pareto_front, scores_of
from sweeper.wording import gain_text, often_cut_text, score_text

if TYPE_CHECKING:
    from sweeper.results.statistics import Comparison

MOST_COMPARED = 100


def verdict_on(reader: StudyReader, trials: Sequence[TrialRecord], winner: TrialRecord) -> dict[str, Any]:
    """`winner` may also be a trial that is tied with the best one."""
    study, spec, baseline = reader.study, reader.study.spec, reader.study.variant(winner.variant).baseline
    metric, confirmed = spec.sweep.metric, _confirmation(reader, trials)
    untuned = (baseline or {}).get(metric)
    gain = None if untuned is None or winner.value is None else spec.objective.cost(untuned - winner.value)
    order, groups = contenders(study, trials), groups_of(reader, winner.variant, metric)
    found = _resampled(reader, order[:MOST_COMPARED])
    equals = [order[row].number for row in sorted({0, *found.tied})] if found else None
    equals = [confirmed.choice, *confirmed.tied] if confirmed else equals
    tied = None if equals is None else [number for number in equals if number != winner.number]
    argument = shlex.quote(study.name) + reader.database.option
    warnings = alternatives.limit_lines(study, trials, winner) + advice.about(
        study, argument, trials, winner, tied or ()
    )
    own = _resampled(reader, [winner]) if found and winner is not order[0] else found
    interval = list(own.gain_interval) if own else None
    if study.confirmation and not confirmed:
        warnings.append("A better trial has come since the finalists were confirmed. Run sweeper confirm again.")
    # Under a preference, the lowest loss is simply that of the trial that changed least.
    if (by_loss := _loss_winner(study, order, winner)) and not spec.train.task.needs_reference:
        warnings.append(_disagreement(metric, winner, by_loss))
    if spec.measures_of("answers") and (examples := examples_of(reader, winner)).scores and examples.is_often_cut():
        whose = f"{len(examples.cut)} of the winner's {len(examples.answers)}"
        warnings.append(often_cut_text(whose, spec.sweep.generation.max_new_tokens))
    return {
        "metric": metric,
        "test": held_out.fields_of(study, winner.number),
        "baseline": baseline,
        "gain": gain,
        "gain_interval": in_its_unit(interval, metric, untuned) if interval else None,
        "loss_gain_interval": interval if metric in LOSS_METRICS else None,
        "tied": tied,
        "compared": min(len(order), MOST_COMPARED) if found else 0,
        "examples": len(groups) or None,
        "examples_needed": _rounded(len(groups) * found.growth) if found and found.growth else None,
        "loss_winner": by_loss.number if by_loss else None,
        "winner": winner.number,
        "pareto": [trial.number for trial in pareto_front(study, trials)],
        "variants": alternatives.of_variants(study, trials, equals),
        "reference": _over_reference(reader, trials, winner),
        "warnings": warnings + data_warnings.lines(study),
        "confirmation": confirmed.to_json() if confirmed else None,
    }


def _confirmation(reader: StudyReader, trials: Sequence[TrialRecord]) -> Confirmation | None:
    stored = confirmation_of(reader.study, trials)
    if stored is None:
        return None
    spec = reader.study.spec
    metric = spec.sweep.metric
    scores = [point.scores[metric] for trial in trials for point in scored_points(spec, trial)]
    example_scores: list[float] = []
    for finalist in stored.finalists:
        scores += finalist.scores
        example_scores += examples_of(reader, reader.trial(finalist.number)).scores.get(metric, [])
    return confirmation.supported(stored, bounds.of_metric(spec, metric, scores, example_scores))


def _rounded(count: float) -> int:
    """Up, to two digits."""
    unit = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return int(math.ceil(count / unit) * unit)


def _loss_winner(study: StudyRecord, order: Sequence[TrialRecord], winner: TrialRecord) -> TrialRecord | None:
    """The trial that the loss would have chosen, if it is another."""
    losses = {trial.number: loss for trial in order if (loss := scores_of(trial).get("eval_loss")) is not None}
    if (
        study.searched_variants  # their losses may be per other tokens
        or study.spec.sweep.metric in LOSS_METRICS
        or losses.get(winner.number, -math.inf) <= min(losses.values(), default=0)
    ):
        return None
    return min(order, key=lambda trial: losses.get(trial.number, math.inf))


def _disagreement(metric: str, winner: TrialRecord, other: TrialRecord) -> str:
    losses = " against ".join(score_text(scores_of(trial)["eval_loss"]) for trial in (other, winner))
    return (
        f"The loss would pick a different winner: trial {other.number} has eval_loss {losses}, and {metric} "
        f"{score_text(other.value)} against {score_text(winner.value)}. To compare their answers, see sweeper samples."
    )


def _resampled(reader: StudyReader, order: Sequence[TrialRecord]) -> "Comparison | None":
    """Against the first one's untuned model."""
    spec = reader.study.spec
    untuned = StoredModel(reader, order[0].variant)
    return resampled(spec.objective, spec, [untuned, *(StoredModel.of(reader, trial) for trial in order)])


def _over_reference(reader: StudyReader, trials: Sequence[TrialRecord], winner: TrialRecord) -> dict[str, Any] | None:
    spec = reader.study.spec
    first = spec.sweep.start_from[0].items() if spec.sweep.first_is_reference else None
    if first is None or not (same := [trial for trial in trials if first <= trial.params.items()]):
        return None
    trial = min(same, key=lambda each: each.state != "complete")
    found = {"trial": trial.number, "state": trial.state, "value": None, "gain": None, "gain_interval": None}
    if trial.state != "complete" or trial.value is None or winner.value is None:
        return found
    # With its rivals, since the winner is the luckiest of them.
    rivals = (
        each for each in contenders(reader.study, trials)[:MOST_COMPARED] if each is not trial and each is not winner
    )
    paired = resampled(spec.objective, spec, [StoredModel.of(reader, model) for model in (trial, winner, *rivals)])
    is_known = paired and trial is not winner and spec.sweep.metric != "perplexity"
    gain = spec.objective.cost(trial.value - winner.value)
    return found | {
        "value": trial.value,
        "gain": gain,
        "gain_interval": list(paired.gain_interval) if paired and is_known else None,
    }


def sentences(spec: Spec, verdict: dict[str, Any], loss: float | None) -> list[str]:
    """The verdict on the eval set in words, but for its warnings. `loss` is the winner's."""
    lines, name, gain, interval = [], verdict["metric"], verdict["gain"], verdict["gain_interval"]
    if verdict["loss_gain_interval"] and verdict["baseline"] and loss is not None:
        name, gain, interval = "eval_loss", verdict["baseline"]["eval_loss"] - loss, verdict["loss_gain_interval"]
    if gain is not None:
        lines.append(f"Gain in {name} over the untuned model: {gain_text(gain, interval)}")
    if spec.kind.knows_training:
        lines.append(held_out.CHOSEN_BY_EVAL + ("" if verdict["test"] else " It has no score on a test set."))
    lines += _reference_lines(verdict) + alternatives.variant_lines(verdict)
    if verdict["confirmation"]:
        confirmed = Confirmation.from_json(verdict["confirmation"])
        return lines + confirmation.sentences(confirmed, verdict["metric"], verdict["test"] is not None)
    if verdict["tied"]:
        lines.append(f"On this eval set it cannot be told apart from {confirmation.trials_text(verdict['tied'])}.")
    elif verdict["compared"] > 1:
        lines.append("On this eval set it is clearly ahead of the other complete trials.")
    if spec.search:
        lines += _about_size(spec, verdict)
        lines.append("Each trial ran on one seed. sweeper confirm retrains the best ones on more.")
    return lines


def _reference_lines(verdict: dict[str, Any]) -> list[str]:
    if (own := verdict["reference"]) is None:
        return []
    start = f"The recipe that you began with, trial {own['trial']},"
    if own["gain"] is None:
        return [f"{start} is {own['state']}, and has no score."]
    if own["trial"] == verdict["winner"]:
        return [f"{start} is the winner."]
    interval = f" (95% interval {' to '.join(map(score_text, own['gain_interval']))})" if own["gain_interval"] else ""
    gain = f"The winner gains {score_text(own['gain'])} over it{interval}."
    return [f"{start} has {verdict['metric']} {score_text(own['value'])}. {gain}"]


def _about_size(spec: Spec, verdict: dict[str, Any]) -> list[str]:
    count = verdict["examples"]
    is_limited = spec.sweep.metric in spec.measures_of("answers") and count == spec.sweep.generation.max_examples
    start = f"{count} eval examples{' (sweep.generation.max_examples)' * is_limited} are too few to tell trials apart"
    if verdict["tied"] and verdict["examples_needed"]:
        gaps = "that gap" if len(verdict["tied"]) == 1 else "half of those gaps"
        return [f"{start}: about {verdict['examples_needed']:,} would show {gaps}, if real."]
    if count and not verdict["compared"] and count < 10 * FEWEST_PROMPTS:
        return [f"{start}: it takes {FEWEST_PROMPTS} distinct prompts for an interval, and about 100 for a useful one."]
    return []
