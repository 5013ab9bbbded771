"""Reaches the verdict on a study from its stored trials and examples."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from sweeper.results import advice, alternatives, bounds, classes, confirmation, data_warnings, other_winner
from sweeper.results.pairing import StoredModel, groups_of, in_its_unit, resampled, untuned_score
from sweeper.results.statistics import Comparison
from sweeper.results.verdict import ReferenceTrial, Verdict
from sweeper.search.trials import scored_points
from sweeper.spec.metrics import LOSS_METRICS, Objective
from sweeper.spec.settings import Spec
from sweeper.store.answers import examples_of
from sweeper.store.records import Confirmation, StudyRecord, TrialRecord
from sweeper.store.studies import StudyReader
from sweeper.store.views import confirmation_of, contenders, held_out_scores, pareto_front, scores_of
from sweeper.wording import often_cut_text, score_text

MOST_COMPARED = 100


@dataclass(frozen=True)
class _Bootstrap:
    """Holds what resampling the eval examples shows. The defaults stand where they cannot be lined up."""

    leaders: list[int] | None = None  # the best trial, and those that are tied with it
    compared: int = 0
    examples_needed: int | None = None
    gain_interval: list[float] | None = None  # the winner's, in the metric
    loss_gain_interval: list[float] | None = None


def verdict_on(reader: StudyReader, trials: Sequence[TrialRecord], winner: TrialRecord) -> Verdict:
    """Returns the verdict on `winner`, which is the best trial or one that is tied with it."""
    study = reader.study
    metric = study.spec.sweep.metric
    order = contenders(study, trials)
    examples = len(groups_of(reader, winner.variant, metric))
    bootstrap = _bootstrap(reader, study.spec.objective, order[:MOST_COMPARED], winner, examples)
    confirmed = _confirmation(reader, trials)
    loss_winner = _loss_winner(study, order, winner)

    leaders = bootstrap.leaders
    if confirmed:
        leaders = [confirmed.choice, *confirmed.tied]
    tied = None
    if leaders is not None:
        tied = [number for number in leaders if number != winner.number]

    class_report = classes.report_of(reader, winner)
    argument = shlex.quote(study.name) + reader.database.option
    warnings = [
        *alternatives.limit_warnings(study, trials, winner),
        *advice.about(study, argument, trials, winner, tied or ()),
        *classes.warnings(class_report, _is_weighted(study, winner)),
        *_outdated_confirmation(study, confirmed),
        *_loss_disagrees(study.spec, winner, loss_winner),
        *_answers_were_cut(reader, winner),
        *data_warnings.lines(study),
    ]
    return Verdict(
        winner=winner.number,
        metric=metric,
        warnings=warnings,
        classes=class_report,
        baseline=study.variant(winner.variant).baseline,
        gain=_gain(study, study.spec.objective, winner),
        gain_interval=bootstrap.gain_interval,
        loss_gain_interval=bootstrap.loss_gain_interval,
        test=held_out_scores(study, winner.number),
        tied=tied,
        compared=bootstrap.compared,
        examples=examples or None,
        examples_needed=bootstrap.examples_needed,
        loss_winner=loss_winner.number if loss_winner else None,
        pareto=[trial.number for trial in pareto_front(study, trials)],
        variants=alternatives.variant_standings(study, trials, leaders),
        reference=_reference(reader, trials, winner),
        confirmation=confirmed,
    )


def verdict_by(reader: StudyReader, trials: Sequence[TrialRecord], metric: str) -> Verdict:
    """Returns the verdict on the best trial by another metric. It has none of the advice, which is on the search's."""
    study = reader.study
    objective = other_winner.objective_by(study.spec, trials, metric)
    order = other_winner.ranked_by(reader, trials, objective)
    winner = order[0]
    examples = len(groups_of(reader, winner.variant, metric))
    bootstrap = _bootstrap(reader, objective, order[:MOST_COMPARED], winner, examples)
    tied = None
    if bootstrap.leaders is not None:
        tied = [number for number in bootstrap.leaders if number != winner.number]
    class_report = classes.report_of(reader, winner)
    warnings = [
        *other_winner.warnings(reader, trials, order, metric),
        *classes.warnings(class_report, _is_weighted(study, winner)),
        *data_warnings.lines(study),
    ]
    return Verdict(
        winner=winner.number,
        metric=metric,
        warnings=warnings,
        classes=class_report,
        baseline=study.variant(winner.variant).baseline,
        gain=_gain(study, objective, winner),
        gain_interval=bootstrap.gain_interval,
        loss_gain_interval=bootstrap.loss_gain_interval,
        test=held_out_scores(study, winner.number),
        tied=tied,
        compared=bootstrap.compared,
        examples=examples or None,
        examples_needed=bootstrap.examples_needed,
        loss_winner=None,
        pareto=[trial.number for trial in pareto_front(study, trials)],
        variants=[],
        reference=None,
        confirmation=None,
    )


def _is_weighted(study: StudyRecord, trial: TrialRecord) -> bool:
    return bool(trial.params.get("class_weights", study.spec.train.class_weights) != "none")


def _gain(study: StudyRecord, objective: Objective, winner: TrialRecord) -> float | None:
    untuned = untuned_score(study, winner, objective.metric)
    tuned = scores_of(winner).get(objective.metric, winner.value)
    if untuned is None or tuned is None:
        return None
    return objective.cost(untuned - tuned)


def _bootstrap(
    reader: StudyReader, objective: Objective, order: Sequence[TrialRecord], winner: TrialRecord, examples: int
) -> _Bootstrap:
    """Resamples the trials in `order`, which has the best first."""
    comparison = _against_untuned(reader, objective, order)
    if comparison is None:
        return _Bootstrap()
    leaders = [order[row].number for row in sorted({0, *comparison.tied})]
    examples_needed = None
    if comparison.growth:
        examples_needed = _round_up_to_two_digits(examples * comparison.growth)

    if winner is not order[0]:
        comparison = _against_untuned(reader, objective, [winner])
    if comparison is None:
        return _Bootstrap(leaders, len(order), examples_needed)
    metric = objective.metric
    interval = list(comparison.gain_interval)
    return _Bootstrap(
        leaders=leaders,
        compared=len(order),
        examples_needed=examples_needed,
        gain_interval=in_its_unit(interval, metric, untuned_score(reader.study, winner, metric)),
        loss_gain_interval=interval if metric in LOSS_METRICS else None,
    )


def _against_untuned(reader: StudyReader, objective: Objective, order: Sequence[TrialRecord]) -> Comparison | None:
    """Compares the trials with each other, and the first with its untuned model."""
    spec = reader.study.spec
    untuned = StoredModel(reader, order[0].variant)
    tuned = [StoredModel.of(reader, trial) for trial in order]
    return resampled(objective, spec, [untuned, *tuned])


def _round_up_to_two_digits(count: float) -> int:
    unit = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return int(math.ceil(count / unit) * unit)


def _confirmation(reader: StudyReader, trials: Sequence[TrialRecord]) -> Confirmation | None:
    """Returns what may be shown of the result of `confirm`, if there is one that still holds."""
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


def _loss_winner(study: StudyRecord, order: Sequence[TrialRecord], winner: TrialRecord) -> TrialRecord | None:
    """Returns the trial that the loss would have chosen, if it is another."""
    if study.searched_variants:  # their losses may be per other tokens
        return None
    if study.spec.sweep.metric in LOSS_METRICS or study.spec.train.task.learns_from_rewards:
        return None
    winner_loss = scores_of(winner).get("eval_loss")
    with_loss = [trial for trial in order if scores_of(trial).get("eval_loss") is not None]
    if winner_loss is None or not with_loss:
        return None
    lowest = min(with_loss, key=_eval_loss)
    if _eval_loss(lowest) < winner_loss:
        return lowest
    return None


def _eval_loss(trial: TrialRecord) -> float:
    return scores_of(trial)["eval_loss"]


def _outdated_confirmation(study: StudyRecord, confirmed: Confirmation | None) -> list[str]:
    if study.confirmation and not confirmed:
        return ["A better trial has come since the finalists were confirmed. Run sweeper confirm again."]
    return []


def _loss_disagrees(spec: Spec, winner: TrialRecord, loss_winner: TrialRecord | None) -> list[str]:
    # Under a preference, the lowest loss is simply that of the trial that changed least.
    if loss_winner is None or spec.train.task.needs_reference:
        return []
    losses = f"{score_text(_eval_loss(loss_winner))} against {score_text(_eval_loss(winner))}"
    scores = f"{score_text(loss_winner.value)} against {score_text(winner.value)}"
    return [
        f"The loss would pick a different winner: trial {loss_winner.number} has eval_loss {losses}, and "
        f"{spec.sweep.metric} {scores}. To compare their answers, see sweeper samples."
    ]


def _answers_were_cut(reader: StudyReader, winner: TrialRecord) -> list[str]:
    spec = reader.study.spec
    if not spec.measures_of("answers"):
        return []
    examples = examples_of(reader, winner)
    if not examples.scores or not examples.is_often_cut():
        return []
    whose = f"{len(examples.cut)} of the winner's {len(examples.answers)}"
    return [often_cut_text(whose, spec.sweep.generation.max_new_tokens)]


def _reference(reader: StudyReader, trials: Sequence[TrialRecord], winner: TrialRecord) -> ReferenceTrial | None:
    """Compares the winner with the recipe that the user began with, if the spec names one."""
    spec = reader.study.spec
    reference = _trial_of_first_recipe(spec, trials)
    if reference is None:
        return None
    if reference.state != "complete" or reference.value is None or winner.value is None:
        return ReferenceTrial(number=reference.number, state=reference.state)
    return ReferenceTrial(
        number=reference.number,
        state=reference.state,
        value=reference.value,
        gain=spec.objective.cost(reference.value - winner.value),
        gain_interval=_interval_over_reference(reader, trials, winner, reference),
    )


def _trial_of_first_recipe(spec: Spec, trials: Sequence[TrialRecord]) -> TrialRecord | None:
    """Returns the first complete trial of that recipe, or else its first trial."""
    if not spec.sweep.first_is_reference:
        return None
    recipe = spec.sweep.start_from[0]
    matching = [trial for trial in trials if recipe.items() <= trial.params.items()]
    return min(matching, key=lambda trial: trial.state != "complete", default=None)


def _interval_over_reference(
    reader: StudyReader, trials: Sequence[TrialRecord], winner: TrialRecord, reference: TrialRecord
) -> list[float] | None:
    spec = reader.study.spec
    if reference is winner or spec.sweep.metric == "perplexity":
        return None
    # Its rivals are resampled with it, since the winner is the luckiest of them.
    order = contenders(reader.study, trials)[:MOST_COMPARED]
    rivals = [trial for trial in order if trial is not reference and trial is not winner]
    models = [StoredModel.of(reader, trial) for trial in (reference, winner, *rivals)]
    comparison = resampled(spec.objective, spec, models)
    if comparison is None:
        return None
    return list(comparison.gain_interval)
