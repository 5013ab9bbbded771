"""Scores several targets, and the first one's untuned model, on the same rows."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.evaluating import answers_file, comparison, measures
from sweeper.evaluating.comparison import Result
from sweeper.evaluating.measures import AnswerMetric
from sweeper.evaluating.rows import Rows, TargetRows
from sweeper.evaluating.running import Runner
from sweeper.evaluating.targets import Target
from sweeper.models import model_files
from sweeper.protocol.examples import Examples
from sweeper.results.held_out import objective_on_test
from sweeper.spec.objectives import TrainingObjective
from sweeper.spec.settings.sweep import Sweep


def refuse_unlike(targets: Sequence[Target]) -> None:
    """Refuses targets that no one file could be put to."""
    first = targets[0]
    for target in targets[1:]:
        if _reads(target.spec.train.task) != _reads(first.spec.train.task):
            raise InputError(
                f"{first.name} has objective: {first.spec.train.objective}, and {target.name} has "
                f"{target.spec.train.objective}, so they read rows in different ways. Evaluate each by itself."
            )


def _reads(task: TrainingObjective) -> object:
    return task.rows, task.has_head, task.problem_type


def fetch_base_weights(targets: Sequence[Target]) -> None:
    """Downloads those that will be loaded, since the ranks run offline."""
    for target in targets:
        is_adapter = target.spec.train.method == "lora" and target.merged_dtype is None
        if target is targets[0] or is_adapter or target.spec.train.task.needs_reference:
            model_files.fetch_weights(target.spec.built_in()[0], target.base)


def answer_metrics(rows: Rows) -> tuple[list[AnswerMetric], list[str]]:
    """Returns the metrics on generated text that these rows allow, each tried once, and notes."""
    first = rows.by_target[0]
    metrics, notes = measures.gathered([of_target.target for of_target in rows.by_target])
    if metrics and "text" in first.tokens.summary_json()["format"]:
        names = ", ".join(metric.name for metric in metrics)
        return [], [f"Plain text has no prompts and answers, so it has no {names}."]
    measures.try_scorers(metrics, first)
    return metrics, notes


def score(rows: Rows, metrics: list[AnswerMetric], runner: Runner, output: Path | None) -> list[Result]:
    """Returns the untuned model's result, and then each target's."""
    first = rows.by_target[0]
    count = len(rows.by_target) + 1
    runner.say(f"Scoring the untuned model on {runner.slot.label} (1 of {count}).")
    results = [_result(first, metrics, runner.untuned(first))]
    for number, of_target in enumerate(rows.by_target, 2):
        runner.say(f"Scoring {of_target.target.name} ({number} of {count}).")
        results.append(_result(of_target, metrics, runner.tuned(of_target)))
        if output:  # so that a later model or a scorer that fails loses no answer
            answers_file.write(output, rows.places, results[0], results[1:])
    results = [_with_answer_scores(result, metrics) for result in results]
    if output:
        answers_file.write(output, rows.places, results[0], results[1:])
    return results


def _result(rows: TargetRows, metrics: list[AnswerMetric], examples: Examples) -> Result:
    all_metrics = {metric.name: metric.measure for metric in metrics}
    spec = rows.target.spec.with_settings({"metrics": all_metrics, "sweep": Sweep(direction="minimize")})
    return Result(rows, spec, examples)


def _with_answer_scores(result: Result, metrics: list[AnswerMetric]) -> Result:
    examples = measures.with_scores(result.examples, result.rows.questions, metrics)
    return dataclasses.replace(result, examples=examples)


def summary(rows: Rows, results: list[Result], notes: list[str]) -> dict[str, Any]:
    """Returns what `eval --json` prints."""
    untuned, first, *others = results
    entries = [_entry(first, untuned, first=None), *(_entry(other, untuned, first) for other in others)]
    return {
        "examples": len(rows.places),
        "left_out": rows.left_out,
        "dropped": rows.dropped,
        "metric": objective_on_test(first.rows.target.spec).metric,
        "untuned": untuned.scores,
        "results": entries,
        "notes": [*notes, *_about_cut_answers([first, *others])],
    }


def _entry(result: Result, untuned: Result, first: Result | None) -> dict[str, Any]:
    over_untuned = comparison.gains(untuned, result)
    over_first = None
    if first:
        over_first = {metric: gain.to_json() for metric, gain in comparison.gains(first, result).items()}
    return {
        "target": result.rows.target.name,
        "metrics": result.scores,
        "gains": {metric: gain.gain for metric, gain in over_untuned.items()},
        "intervals": {metric: gain.interval for metric, gain in over_untuned.items()},
        "gain_over_first": over_first,
        "not_comparable": [
            metric for metric in result.scores if not comparison.means_the_same(metric, untuned, result)
        ],
    }


def _about_cut_answers(results: list[Result]) -> list[str]:
    notes = []
    for result in results:
        examples = result.examples
        if result.spec.measures_of("answers") and examples.is_often_cut():
            notes.append(
                f"{len(examples.cut):,} answers of {result.rows.target.name} were cut off, and are scored as they "
                "stand. If they need the room, raise sweep.generation.max_new_tokens with --set."
            )
    return notes
