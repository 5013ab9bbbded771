"""Shows a whole study in W&B: a saved view, and a run that holds the tables of trials and of answers."""

from collections.abc import Sequence
from typing import Any

import wandb

from sweeper.errors import redact
from sweeper.protocol import curves
from sweeper.store.answers import Row
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import held_out_scores, view_of
from sweeper.tracking.wandb import runs
from sweeper.tracking.wandb.values import public_params
from sweeper.wording import value_text


def save_view(study: StudyRecord, entity: str | None) -> str:
    """Saves a view with the usual panels over the study's trials, and returns its link."""
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as views

    spec = study.spec
    metric = spec.sweep.metric
    api = wandb.Api(timeout=runs.WAIT_SECONDS)
    entity = entity or api.default_entity
    api.create_project(spec.wandb.project, entity)
    names = list(spec.space)
    if spec.model:
        names = [runs.config_name(name) for name in names]
    axes = [*map(panels.Config, names), panels.SummaryMetric(metric)]
    of_steps = ["train_loss"]
    if spec.train.task.learns_from_rewards:
        of_steps = curves.names(list(spec.train.rewards))
    shown = [
        panels.ParallelCoordinatesPlot(columns=[panels.ParallelCoordinatesPlotColumn(axis) for axis in axes]),
        panels.ParameterImportancePlot(with_respect_to=metric),
        *(panels.LinePlot(x=runs.x_axis(study), y=[name], max_runs_to_show=100) for name in (metric, *of_steps)),
    ]
    only = [views.Metric("Group") == study.name, views.Metric("JobType") == "trial"]
    view = views.Workspace(
        entity=entity,
        project=spec.wandb.project,
        name=f"sweeper {study.name}",
        sections=[views.Section(name="Trials", panels=shown, is_open=True)],
        runset_settings=views.RunsetSettings(filters=only),
    )
    return str(view.save().url)


def write_summary(
    run: Any, study: StudyRecord, trials: Sequence[TrialRecord], winner: TrialRecord, answers: Sequence[Row]
) -> None:
    best = {"trial": winner.number, study.spec.sweep.metric: winner.value, **public_params(study, winner)}
    run.summary.update({f"best/{name}": value for name, value in best.items()})
    untuned = study.variant(winner.variant).baseline or {}
    run.summary.update({f"untuned/{name}": value for name, value in untuned.items()})
    if test := held_out_scores(study, winner.number):
        run.summary.update({f"test/{name}": value for name, value in test.metrics.items()})
        run.summary.update({f"test/untuned/{name}": value for name, value in test.baseline.items()})
    tables = {"trials": _trials(study, trials)}
    if answers:
        tables["answers"] = _answers(answers)
    run.log(tables)
    runs.finish(run)


def _trials(study: StudyRecord, trials: Sequence[TrialRecord]) -> Any:
    names = list(study.spec.space)
    # A column takes one type, so choices that are not all numbers go as text.
    numeric = {name for name in names if all(type(trial.params.get(name, 0)) in (int, float) for trial in trials)}
    rows = []
    for trial in trials:
        view = view_of(trial, study)
        params = public_params(study, trial)
        row: list[Any] = [view.number, view.state, view.value, view.progress, view.seconds]
        for name in names:
            if name in numeric:
                row.append(params.get(name))
            else:
                row.append(value_text(params.get(name, "")))
        rows.append(row)
    columns = ["trial", "state", "value", "progress", "seconds", *(f"params.{name}" for name in names)]
    return wandb.Table(columns=columns, data=rows)


def _answers(rows: Sequence[Row]) -> Any:
    """Returns a table of plain text, which W&B does not render as markup."""
    text_columns = ["prompt", "reference", "untuned", "output"]
    if any("other_references" in row for row in rows):
        text_columns.append("other_references")
        rows = [row | {"other_references": "\n".join(row.get("other_references", []))} for row in rows]
    metrics = list(rows[0]["scores"])
    cells = []
    for row in rows:
        texts = [redact(row[name] or "") for name in text_columns]
        scores = [row["scores"].get(name) for name in metrics]
        cells.append(texts + scores)
    return wandb.Table(columns=text_columns + [f"scores.{name}" for name in metrics], data=cells)
