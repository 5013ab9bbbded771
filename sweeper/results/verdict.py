"""The winner, and how far to believe it."""

import math
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sweeper.results import cautions, confirmation
from sweeper.spec.metrics import LOSS_METRICS
from sweeper.store.answers import examples_of
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.schema import BASELINE
from sweeper.store.studies import StudyReader
from sweeper.store.views import confirmation_of, ranked, scores_of
from sweeper.wording import often_cut_text, score_text

if TYPE_CHECKING:
    from sweeper.results.statistics import Comparison

MOST_COMPARED = 100
FEWEST_PROMPTS = 10


def verdict_on(reader: StudyReader, trials: Sequence[TrialRecord], winner: TrialRecord) -> dict[str, Any]:
    study, spec = reader.study, reader.study.spec
    metric, confirmed = spec.sweep.metric, confirmation_of(study, trials)
    untuned = (study.baseline or {}).get(metric)
    gain = None if untuned is None or winner.value is None else spec.objective.cost(untuned - winner.value)
    order, groups = ranked(spec, trials), _groups(reader)
    found = _resampled(reader, order[:MOST_COMPARED], groups)
    tied = [order[row].number for row in found.tied if row] if found else None
    warnings = cautions.about(study, shlex.quote(study.name) + reader.database.option, trials, winner, tied or ())
    own = _resampled(reader, [winner], groups) if found and winner is not order[0] else found
    interval = list(own.gain_interval) if own else None
    if study.confirmation and not confirmed:
        warnings.append("A better trial has come since the finalists were confirmed. Run sweeper confirm again.")
    # Under a preference, the lowest loss is simply that of the trial that changed least.
    if (by_loss := _loss_winner(study, order, winner)) and not spec.train.task.needs_reference:
        warnings.append(_disagreement(metric, winner, by_loss))
    if spec.measures_of("answers") and (examples := examples_of(reader, winner)).scores and examples.is_often_cut():
        whose = f"{len(examples.cut)} of the winner's {len(examples.answers)}"
        warnings.append(often_cut_text(whose, spec.sweep.generation.max_new_tokens))
    in_its_unit = interval
    if metric == "perplexity" and interval and untuned:
        in_its_unit = [untuned * (1 - math.exp(-end)) for end in interval]
    return {
        "metric": metric,
        "baseline": study.baseline,
        "gain": gain,
        "gain_interval": in_its_unit,
        "loss_gain_interval": interval if metric in LOSS_METRICS else None,
        "tied": confirmed["tied"] if confirmed else tied,
        "compared": min(len(order), MOST_COMPARED) if found else 0,
        "examples": len(groups) or None,
        "examples_needed": _rounded(len(groups) * found.growth) if found and found.growth else None,
        "loss_winner": by_loss.number if by_loss else None,
        "warnings": warnings,
        "confirmation": confirmed,
    }


def _rounded(count: float) -> int:
    """Up, to two digits."""
    unit = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return int(math.ceil(count / unit) * unit)


def _loss_winner(study: StudyRecord, order: Sequence[TrialRecord], winner: TrialRecord) -> TrialRecord | None:
    """The trial that the loss would have chosen, if it is another."""
    losses = {trial.number: loss for trial in order if (loss := scores_of(trial).get("eval_loss")) is not None}
    if study.spec.sweep.metric in LOSS_METRICS or losses.get(winner.number, -math.inf) <= min(
        losses.values(), default=0
    ):
        return None
    return min(order, key=lambda trial: losses.get(trial.number, math.inf))


def _disagreement(metric: str, winner: TrialRecord, other: TrialRecord) -> str:
    losses = " against ".join(score_text(scores_of(trial)["eval_loss"]) for trial in (other, winner))
    return (
        f"The loss would pick a different winner: trial {other.number} has eval_loss {losses}, and {metric} "
        f"{score_text(other.value)} against {score_text(winner.value)}. To compare their answers, see sweeper samples."
    )


def _groups(reader: StudyReader) -> list[int]:
    """For each example that the objective is measured on, a number that it shares with those of the same prompt."""
    spec, untuned = reader.study.spec, reader.examples(BASELINE, 0.0)
    if (measure := spec.measures.get(spec.sweep.metric)) is None or measure.needs == "outputs":
        return list(next(iter(reader.curve(BASELINE)), {}).get("groups") or ())
    if measure.needs == "data":
        return untuned.groups.get(spec.sweep.metric, [])
    return [question.group for question in reader.questions()[: len(untuned.rows(spec.sweep.metric) or ())]]


def _resampled(reader: StudyReader, order: Sequence[TrialRecord], groups: list[int]) -> "Comparison | None":
    if len(set(groups)) < FEWEST_PROMPTS:
        return None
    import numpy as np

    from sweeper.metrics.scoring import tallied, total_of
    from sweeper.results.statistics import compare, compare_scores

    spec, numbered = reader.study.spec, np.unique(np.array(groups, np.uint64), return_inverse=True)[1]
    untuned, *found = [reader.examples(BASELINE, 0.0), *(examples_of(reader, trial) for trial in order)]
    if (measure := spec.measures.get(spec.sweep.metric)) is None:
        losses, targets = np.array([each.losses for each in found]), np.array(reader.curve(BASELINE)[0]["targets"])
        return compare(losses, np.array(untuned.losses), targets, numbered)
    rows = [each.rows(spec.sweep.metric) for each in (untuned, *found)]
    if any(len(each or ()) != len(groups) for each in rows):  # format 1 kept no answers
        return None
    return compare_scores(
        np.array(tallied(measure.kind, rows), float), numbered, total_of(measure.kind), -spec.objective.cost(1)
    )


def sentences(study: StudyRecord, verdict: dict[str, Any], loss: float | None) -> list[str]:
    """The verdict in words, but for its warnings. `loss` is the winner's."""
    lines, name, gain, interval = [], verdict["metric"], verdict["gain"], verdict["gain_interval"]
    if verdict["loss_gain_interval"] and study.baseline and loss is not None:
        name, gain, interval = "eval_loss", study.baseline["eval_loss"] - loss, verdict["loss_gain_interval"]
    if interval and gain is not None:
        low, high = interval
        doubt = "" if low > 0 else " It is not clearly better than no tuning."
        lines.append(
            f"Gain in {name} over the untuned model: {gain:.4f} (95% interval {low:.4f} to {high:.4f}).{doubt}"
        )
    elif gain is not None:
        lines.append(f"Gain in {name} over the untuned model: {score_text(gain)}.")
    if verdict["confirmation"]:
        return lines + confirmation.sentences(verdict["confirmation"], verdict["metric"])
    if verdict["tied"]:
        lines.append(f"On this eval set it cannot be told apart from {confirmation.trials_text(verdict['tied'])}.")
    elif verdict["compared"] > 1:
        lines.append("On this eval set it is clearly ahead of the other complete trials.")
    if study.spec.search:
        lines += _about_size(study, verdict)
        lines.append("Each trial ran on one seed. sweeper confirm retrains the best ones on more.")
    return lines


def _about_size(study: StudyRecord, verdict: dict[str, Any]) -> list[str]:
    count, spec = verdict["examples"], study.spec
    is_limited = spec.sweep.metric in spec.measures_of("answers") and count == spec.sweep.generation.max_examples
    start = f"{count} eval examples{' (sweep.generation.max_examples)' * is_limited} are too few to tell trials apart"
    if verdict["tied"] and verdict["examples_needed"]:
        gaps = "that gap" if len(verdict["tied"]) == 1 else "half of those gaps"
        return [f"{start}: about {verdict['examples_needed']:,} would show {gaps}, if real."]
    if count and not verdict["compared"] and count < 10 * FEWEST_PROMPTS:
        return [f"{start}: it takes {FEWEST_PROMPTS} distinct prompts for an interval, and about 100 for a useful one."]
    return []
