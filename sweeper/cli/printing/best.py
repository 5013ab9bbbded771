"""Prints the winner, its scores, and how far to believe them."""

from typing import Any

from sweeper.api.study import Study
from sweeper.cli.printing.classes import print_classes
from sweeper.cli.printing.output import print_json, say
from sweeper.cli.printing.trials import other_metrics
from sweeper.results import held_out
from sweeper.results.sentences import front_lines, sentences
from sweeper.results.verdict import Verdict
from sweeper.spec.settings import Spec
from sweeper.store.views import Trial
from sweeper.wording import params_text, score_text


def print_best(
    study: Study,
    as_json: bool = False,
    prefer: str | None = None,
    by: str | None = None,
    most_classes: int | None = None,
) -> None:
    best = study.best(prefer, by=by)
    verdict = study.judge(prefer, by=by)
    if as_json:
        print_json(best.to_dict() | verdict.to_json())
        return
    snapshot = study.snapshot()
    spec = snapshot.study.spec
    is_by_other = verdict.metric != spec.sweep.metric
    title = f"Best by {by}" if is_by_other else "Best"
    say(f"{title}: trial {best.number}  {params_text(best.params)}".rstrip())
    _print_all_scores(spec, best, verdict)
    if prefer:
        say(f"It is the best on {prefer} among the trials that are tied for the lead.")
    if verdict.classes:
        print_classes(verdict.classes, most_classes)

    front = front_lines(snapshot.study, [snapshot.trials[number] for number in verdict.pareto])
    for line in [*sentences(spec, verdict, best.eval_loss), *front, *verdict.warnings]:
        say(line)
    if is_by_other and spec.kind.keeps_weights:
        say(f"To export it: sweeper export {study.argument} DIR --trial {best.number}")


def _print_all_scores(spec: Spec, best: Trial, verdict: Verdict) -> None:
    metrics = _shown_metrics(spec, verdict.metric)
    width = max(11, *map(len, metrics))
    if test := verdict.test:
        say(f"{held_out.heading(test.examples)}:")
        _print_scores(metrics, test.metrics, test.baseline, width)
        for line in held_out.gain_lines(spec, test):
            say(line)
        say("On the eval set, which was used for choosing:")
    _print_scores(metrics, best.scores | {verdict.metric: best.value}, verdict.baseline or {}, width)
    if best.weights:
        say(f"  {'weights':<{width}} {best.weights}")


def _shown_metrics(spec: Spec, first: str) -> list[str]:
    names = list(dict.fromkeys([first, spec.sweep.metric, "eval_loss", "perplexity", *other_metrics(spec)]))
    is_asked_for = "perplexity" in (first, spec.sweep.metric)
    if not spec.kind.scores_examples and not is_asked_for:  # Its loss may not be one of tokens.
        names.remove("perplexity")
    return names


def _print_scores(metrics: list[str], scores: dict[str, Any], untuned: dict[str, Any], width: int) -> None:
    for name in metrics:
        if scores.get(name) is None:
            continue
        line = f"  {name:<{width}} {score_text(scores[name])}"
        if name in untuned:
            line += f"  (untuned: {score_text(untuned[name])})"
        say(line)
