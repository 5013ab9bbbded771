"""Renders a study as one HTML page that needs nothing else. Each helper gives the variables of one part of it."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2

from sweeper import wording
from sweeper.results import data_warnings, held_out
from sweeper.results.report import sampling
from sweeper.results.report.figures import Figures
from sweeper.results.sentences import sentences
from sweeper.results.table import note_on
from sweeper.results.verdict import VariantStanding, Verdict
from sweeper.spec.settings import Spec
from sweeper.store.answers import Row
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import Trial, count_states, ranked, scores_of, shown_variant

MOST_ANSWERS = 100
MOST_CLASSES = 100

Variables = dict[str, Any]


def render(
    study: StudyRecord,
    trials: Sequence[TrialRecord],
    best: Trial | None,
    verdict: Verdict | None,
    answers: Sequence[Row] = (),
    steps: Mapping[int, sampling.Steps] | None = None,
) -> str:
    """Returns the page. `best` and `verdict` are None while no trial can win."""
    spec = study.spec
    winner = trials[best.number] if best else None
    variant = shown_variant(study, winner)
    untuned = (variant.baseline or {}).get(spec.sweep.metric)
    figures = Figures(spec, trials, winner, untuned)
    return _template().render(
        study=study,
        spec=spec,
        model=variant.spec.model,
        best=best,
        verdict=verdict,
        untuned=untuned,
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
        **_totals(trials),
        **_verdict_in_words(study, best, verdict),
        **_charts(figures, verdict),
        sampling=sampling.charts(figures, steps) if steps else [],
        answers=answers[:MOST_ANSWERS],
        answered=len(answers),
        by_class=verdict.classes if verdict else None,
        most_classes=MOST_CLASSES,
        **_tables_of_trials(study, trials),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(
        score=wording.score_text,
        value=wording.value_text,
        duration=wording.duration_text,
        printable=wording.printable,
        standing_text=_standing_text,
    )
    return environment.from_string((files(__name__) / "page.html").read_text(encoding="utf-8"))


def _standing_text(standing: VariantStanding, winner: int) -> str:
    if standing.best == winner:
        return "the winner"
    if standing.past_limit:
        return standing.past_limit
    if standing.tied is None:
        return standing.fault or ""
    if standing.tied:
        return "tied with the winner"
    return "clearly behind"


def _totals(trials: Sequence[TrialRecord]) -> Variables:
    return {
        "counts": {state: count for state, count in count_states(trials).items() if count},
        "seconds": sum(trial.seconds * (trial.world_size or 1) for trial in trials),
    }


def _verdict_in_words(study: StudyRecord, best: Trial | None, verdict: Verdict | None) -> Variables:
    if best is None or verdict is None:
        return {"warnings": data_warnings.lines(study)}
    return {
        "sentences": sentences(study.spec, verdict, best.eval_loss, with_variants=False),  # they have a table
        "warnings": verdict.warnings,
        **_test_in_words(study.spec, verdict),
    }


def _test_in_words(spec: Spec, verdict: Verdict) -> Variables:
    if verdict.test is None:
        return {}
    return {
        "test_metric": held_out.objective_on_test(spec).metric,
        "test_heading": held_out.heading(verdict.test.examples),
        "test_gain": held_out.gain_lines(spec, verdict.test),
    }


def _charts(figures: Figures, verdict: Verdict | None) -> Variables:
    """Returns the charts. Those with nothing to show are None or empty."""
    spec = figures.spec
    charts: Variables = {"curves": None, "against": [], "parallel": None, "trade_offs": []}
    if figures.has_scores:
        charts["curves"] = figures.curves()
        charts["against"] = [figures.against(name) for name in spec.space]
        if spec.search:
            charts["parallel"] = figures.parallel()
    if verdict:
        charts["trade_offs"] = [figures.trade_off(name, verdict.pareto) for name in spec.sweep.other_metrics]
    return charts | {"importance": figures.importance(), "timeline": figures.timeline()}


def _tables_of_trials(study: StudyRecord, trials: Sequence[TrialRecord]) -> Variables:
    spec = study.spec
    incomplete = [trial for trial in trials if trial.state != "complete"]
    return {
        "trials": ranked(spec, trials) + incomplete,
        "failures": [trial for trial in trials if trial.error],
        "space": list(spec.space),
        "others": [name for name in spec.measures if name != spec.sweep.metric],
        "scores_of": scores_of,
        "note_on": note_on,
    }
