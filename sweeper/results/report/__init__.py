"""A study as one HTML page that needs nothing else."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from sweeper import wording
from sweeper.results import data_warnings, held_out
from sweeper.results import verdict as verdicts
from sweeper.results.report.figures import Figures
from sweeper.store.answers import Confusion, Row
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import Trial, count_states, past_limit, ranked, scores_of, shown_variant

MOST_ANSWERS = MOST_CLASSES = 100


def render(
    study: StudyRecord,
    trials: Sequence[TrialRecord],
    best: Trial | None,
    verdict: dict[str, Any] | None,
    answers: Sequence[Row] = (),
    confusion: Confusion | None = None,
) -> str:
    spec, order = study.spec, ranked(study.spec, trials)
    variant = shown_variant(study, trials[best.number] if best else None)
    untuned = (variant.baseline or {}).get(spec.sweep.metric)
    figures = Figures(spec, trials, best.number if best else None, untuned)
    test = verdict["test"] if verdict else None
    has_scores = any(figures.scored.values())
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(
        score=wording.score_text, value=wording.value_text, duration=wording.duration_text, printable=wording.printable
    )
    page = environment.from_string((files(__name__) / "page.html").read_text(encoding="utf-8"))
    return page.render(
        study=study,
        spec=spec,
        best=best,
        untuned=untuned,
        test=test,
        test_metric=held_out.objective_on_test(spec).metric,
        test_heading=held_out.heading(test) if test else None,
        test_gain=held_out.gain_lines(spec, test) if test else [],
        sentences=verdicts.sentences(spec, verdict | {"variants": []}, best.eval_loss) if best and verdict else [],
        warnings=verdict["warnings"] if verdict else data_warnings.lines(study),
        counts={state: count for state, count in count_states(trials).items() if count},
        seconds=sum(trial.seconds * (trial.world_size or 1) for trial in trials),
        curves=figures.curves() if has_scores else None,
        against=[figures.against(name) for name in figures.space] if has_scores else [],
        space=list(figures.space),
        variants=verdict["variants"] if verdict else [],
        front=verdict["pareto"] if verdict and spec.sweep.other_metrics else [],
        trade_offs=[figures.trade_off(name, verdict["pareto"]) for name in spec.sweep.other_metrics] if verdict else [],
        past_limit=lambda trial: past_limit(study, trial),
        model=variant.spec.model,
        parallel=figures.parallel() if has_scores and spec.search else None,
        importance=figures.importance(),
        timeline=figures.timeline() if any(trial.spans for trial in trials) else None,
        answers=answers[:MOST_ANSWERS],
        confusion=confusion,
        classes=confusion.shown(MOST_CLASSES) if confusion else [],
        answered=len(answers),
        failures=[trial for trial in trials if trial.error],
        others=[name for name in spec.measures if name != spec.sweep.metric],
        scores_of=scores_of,
        trials=[*order, *(trial for trial in trials if trial.state != "complete")],
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )
