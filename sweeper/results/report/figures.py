"""Builds the report's charts, as the JSON that plotly.js draws."""

import html
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sweeper.protocol.spans import Span
from sweeper.search.importance import importances
from sweeper.search.trials import curve
from sweeper.spec.settings import Spec
from sweeper.spec.space import Dimension, Range, is_ordered
from sweeper.store.records import TrialRecord
from sweeper.store.views import scores_of
from sweeper.wording import params_text, value_text

Figure = dict[str, Any]  # or a part of one: a trace, an axis or an annotation
COLOURS = {"winner": "#d9480f", "complete": "#1c64b8", "ended early": "#9aa3ad", "broken": "#7b2d8e"}  # by kind
_DOTTED = {"dash": "dot", "color": "#333", "width": 1}
_PROGRESS_AXIS = {"title": {"text": "share of its examples seen"}, "tickformat": ".0%"}
_LONGEST_LABEL = 200
_MOST_TICKS = 6  # on an axis of the parallel coordinates


@dataclass(frozen=True)
class Line:
    """Holds the points of one trial in a chart."""

    trial: TrialRecord
    x: list[Any]
    y: list[Any]


@dataclass(frozen=True)
class _ParallelAxis:
    heights: list[float]  # of each trial, from 0 to 1
    ticks: list[tuple[float, str]]  # the heights that are labelled, with their texts


class Figures:
    """Builds the charts of one study. Trials are coloured by their kind, which is a key of `COLOURS`."""

    def __init__(
        self, spec: Spec, trials: Sequence[TrialRecord], winner: TrialRecord | None, untuned: float | None
    ) -> None:
        self.spec = spec
        self.trials = trials
        self.untuned = untuned
        self.metric_label = _label(spec.sweep.metric)
        self.by_kind: dict[str, list[TrialRecord]] = {}
        self.scored_by_kind: dict[str, list[TrialRecord]] = {}
        for kind in reversed(COLOURS):  # the winner is drawn last, on top
            self.by_kind[kind] = [trial for trial in trials if _kind(trial, winner) == kind]
            if kind != "broken":  # a diverged trial's scores would flatten all the others
                self.scored_by_kind[kind] = [trial for trial in self.by_kind[kind] if curve(spec, trial)]

    @property
    def has_scores(self) -> bool:
        return any(self.scored_by_kind.values())

    def curves(self) -> Figure:
        """Returns the learning curves, with the untuned model's score as a dotted line."""
        traces = []
        for kind, trials in self.scored_by_kind.items():
            lines = [self._learning_curve(trial) for trial in trials]
            traces.append(_trace(kind, lines, "lines+markers"))
        if self.untuned is not None:
            traces.append({"x": [0, 1], "y": [self.untuned] * 2, "mode": "lines", "name": "untuned", "line": _DOTTED})
        return _figure(traces, _PROGRESS_AXIS, self.metric_label)

    def over_progress(self, lines: Sequence[Line], title: str) -> Figure:
        """Returns a small chart of something that the trials' steps have reported."""
        traces = []
        for kind, trials in self.by_kind.items():
            numbers = {trial.number for trial in trials}
            traces.append(_trace(kind, [line for line in lines if line.trial.number in numbers], "lines"))
        return _figure(traces, _PROGRESS_AXIS, _label(title), showlegend=False, height=260)

    def against(self, name: str) -> Figure:
        """Returns the scores against one hyperparameter."""
        dimension = self.spec.space[name]
        is_number = _is_number(dimension, [trial.params[name] for trial in self.trials if name in trial.params])
        traces = []
        for kind, trials in self.scored_by_kind.items():
            lines = [self._point_against(name, trial, is_number) for trial in trials if name in trial.params]
            traces.append(_trace(kind, lines, "markers"))
        x_axis = _hyperparameter_axis(name, dimension, is_number)
        return _figure(traces, x_axis, self.metric_label, showlegend=False, height=260)

    def trade_off(self, other_metric: str, front: Sequence[int]) -> Figure:
        """Returns the scores against another objective, with a line through the trials of the Pareto front."""
        on_front = _points_by_metric(other_metric, [trial for trial in self.trials if trial.number in front])
        on_front.sort(key=lambda point: point.y)
        front_trace = {
            "x": [point.x[0] for point in on_front],
            "y": [point.y[0] for point in on_front],
            "name": "Pareto front",
            "mode": "lines+markers",
            "line": _DOTTED,
            "marker": {"symbol": "circle-open", "size": 16},
            "hoverinfo": "skip",
        }
        traces: list[Figure] = [front_trace]
        for kind, trials in self.scored_by_kind.items():
            traces.append(_trace(kind, _points_by_metric(other_metric, trials), "markers"))
        return _figure(traces, {"title": {"text": _label(other_metric)}}, self.metric_label)

    def parallel(self) -> Figure:
        """Returns the parallel coordinates: an axis for each hyperparameter, and a last one for the score."""
        scored = list(itertools.chain(*self.scored_by_kind.values()))
        axes = self._parallel_axes(scored)
        places = list(range(len(axes)))
        heights = {}
        for index, trial in enumerate(scored):
            heights[trial.number] = [axis.heights[index] for axis in axes]
        traces = []
        for kind, trials in self.scored_by_kind.items():
            lines = [Line(trial, places, heights[trial.number]) for trial in trials]
            traces.append(_trace(kind, lines, "lines") | {"hoverinfo": "text"})
        x_axis = {
            "tickvals": places,
            "ticktext": [*map(_label, self.spec.space), self.metric_label],
            "range": [-0.3, len(axes) - 0.7],
            "gridcolor": "#555",
            "zeroline": False,
        }
        return _figure(traces, x_axis, annotations=_tick_labels(axes), yaxis={"visible": False})

    def importance(self) -> tuple[str, Figure] | None:
        """Returns a caption and a bar for each hyperparameter, unless too few trials have scores."""
        if not self.spec.search:
            return None
        measured = importances(self.spec, self.trials)
        if measured is None:
            return None
        at, count, shares = measured
        bars = {
            "type": "bar",
            "orientation": "h",
            "x": list(reversed(shares.values())),
            "y": [_label(name) for name in reversed(shares)],
            "marker": {"color": COLOURS["complete"]},
        }
        figure = _figure([bars], {"tickformat": ".0%"}, showlegend=False, height=70 + 34 * len(shares))
        return f"PED-ANOVA over the {count} trials that reached {at:.0%}, by their score there.", figure

    def timeline(self) -> Figure | None:
        """Returns a bar for each attempt in the lane of its devices, unless no trial has begun."""
        if not any(trial.spans for trial in self.trials):
            return None
        outline = 1 if len(self.trials) < 200 else 0
        traces = [_attempt_bars(kind, trials, outline) for kind, trials in self.by_kind.items()]
        lanes = {lane for trace in traces for lane in trace["y"]}
        x_axis = {"type": "date", "title": {"text": "UTC"}}
        return _figure(traces, x_axis, barmode="overlay", height=150 + 24 * len(lanes))

    def _score(self, trial: TrialRecord) -> float:
        """Returns the trial's score, or its latest while it has none."""
        if trial.value is not None:
            return trial.value
        _, latest = curve(self.spec, trial)[-1]
        return self.spec.objective.score(latest)

    def _learning_curve(self, trial: TrialRecord) -> Line:
        objective = self.spec.objective
        points = curve(self.spec, trial)
        return Line(trial, x=[progress for progress, _ in points], y=[objective.score(cost) for _, cost in points])

    def _point_against(self, name: str, trial: TrialRecord, is_number: bool) -> Line:
        value = trial.params[name]
        if not is_number:
            value = _label(value_text(value))
        return Line(trial, x=[value], y=[self._score(trial)])

    def _parallel_axes(self, trials: Sequence[TrialRecord]) -> list[_ParallelAxis]:
        axes = []
        for name, dimension in self.spec.space.items():
            axes.append(_parallel_axis(dimension, [trial.params.get(name, "unused") for trial in trials]))
        linear = Range(low=0, high=1)
        axes.append(_parallel_axis(linear, [self._score(trial) for trial in trials]))
        return axes


def _kind(trial: TrialRecord, winner: TrialRecord | None) -> str:
    if trial.state in ("diverged", "oom", "failed"):
        return "broken"
    if trial.state != "complete":
        return "ended early"
    if trial is winner:
        return "winner"
    return "complete"


def _label(text: str) -> str:
    """Shortens and escapes a user's text: plotly reads tags in its labels, links included."""
    if len(text) > _LONGEST_LABEL:
        text = text[:_LONGEST_LABEL] + "…"
    return html.escape(text, quote=False)


def _trace(kind: str, lines: Sequence[Line], mode: str) -> Figure:
    """Returns all of a kind's trials in one trace, which keeps a thousand of them quick to draw. None parts them."""
    xs: list[Any] = []
    ys: list[Any] = []
    texts: list[str | None] = []
    for line in lines:
        text = _label(f"trial {line.trial.number}: {params_text(line.trial.params)}")
        xs += [*line.x, None]
        ys += [*line.y, None]
        texts += [text] * len(line.x) + [None]

    width = 1.2
    size = 6
    opacity = max(0.15, min(0.9, 6 / math.sqrt(len(lines) or 1)))
    if kind == "winner":
        width = 3
        opacity = 1
        if mode == "markers":
            size = 11
    return {
        "x": xs,
        "y": ys,
        "text": texts,
        "hoverinfo": "text+y",
        "name": kind,
        "mode": mode,
        "line": {"color": COLOURS[kind], "width": width},
        "marker": {"color": COLOURS[kind], "size": size},
        "opacity": opacity,
    }


def _points_by_metric(metric: str, trials: Sequence[TrialRecord]) -> list[Line]:
    scored = [trial for trial in trials if trial.value is not None]
    return [Line(trial, x=[scores_of(trial).get(metric)], y=[trial.value]) for trial in scored]


def _lane(span: Span) -> str:
    lane = f"{span.host} {span.devices}"
    return f"{lane}, seat {span.seat + 1}" if span.seat else lane


def _attempt_bars(kind: str, trials: Sequence[TrialRecord], outline: int) -> Figure:
    attempts = [(trial, span) for trial in trials for span in trial.spans]
    return {
        "type": "bar",
        "orientation": "h",
        "name": kind,
        "base": [datetime.fromtimestamp(span.start, UTC).strftime("%F %T.%f") for _, span in attempts],
        "x": [1000 * (span.end - span.start) for _, span in attempts],
        "y": [_label(_lane(span)) for _, span in attempts],
        "text": [f"trial {trial.number}: {trial.state}" for trial, _ in attempts],
        "textposition": "none",
        "hoverinfo": "text",
        "marker": {"color": COLOURS[kind], "line": {"color": "#fff", "width": outline}},
    }


def _is_number(dimension: Dimension, values: list[Any]) -> bool:
    return is_ordered(values) and (isinstance(dimension, Range) or is_ordered(dimension))


def _is_log(dimension: Dimension) -> bool:
    if isinstance(dimension, Range):
        return dimension.log
    return min(dimension) > 0


def _hyperparameter_axis(name: str, dimension: Dimension, is_number: bool) -> Figure:
    axis: Figure = {"title": {"text": _label(name)}, "type": "category", "exponentformat": "e"}
    if is_number:
        axis["type"] = "log" if _is_log(dimension) else "linear"
        if not isinstance(dimension, Range):
            axis["tickvals"] = dimension
    if isinstance(dimension, Range) and dimension.log and dimension.high < 1:
        axis |= {"dtick": "D2", "tickformat": ".0e"}
    return axis


def _parallel_axis(dimension: Dimension, values: list[Any]) -> _ParallelAxis:
    positions = _positions(dimension, values)
    low = min(positions)
    high = max(positions)
    if high > low:
        heights = [(position - low) / (high - low) for position in positions]
    else:
        heights = [0.5] * len(positions)
    ticks = sorted(set(zip(heights, map(_tick_text, values), strict=True)))
    if isinstance(dimension, Range) or len(ticks) > _MOST_TICKS:
        ticks = [ticks[0], ticks[-1]]
    return _ParallelAxis(heights, ticks)


def _positions(dimension: Dimension, values: list[Any]) -> list[float]:
    """Returns where each value lies along its axis. Unless all are numbers, they are evenly spaced."""
    if not _is_number(dimension, values):
        texts = list(dict.fromkeys(map(value_text, sorted(values, key=_numbers_last))))
        return [texts.index(value_text(value)) for value in values]
    if _is_log(dimension) and min(values) > 0:
        return [math.log(value) for value in values]
    return values


def _numbers_last(value: Any) -> tuple[float, str]:
    if is_ordered([value]):
        return value, ""
    return -math.inf, value_text(value)


def _tick_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value_text(value)[:24]


def _tick_labels(axes: Sequence[_ParallelAxis]) -> list[Figure]:
    style = {"showarrow": False, "bgcolor": "rgba(255,255,255,.85)"}
    labels = []
    for place, axis in enumerate(axes):
        for height, text in axis.ticks:
            labels.append({"x": place, "y": height, "text": _label(text), **style})
    return labels


def _figure(traces: list[Figure], x_axis: Figure, y_title: str = "", **layout: Any) -> Figure:
    """Returns a figure of those traces that have points. `layout` replaces parts of the usual one."""
    usual = {
        "xaxis": x_axis | {"automargin": True},
        "yaxis": {"title": {"text": y_title}, "automargin": True, "zeroline": False},
        "margin": {"l": 50, "r": 16, "t": 30, "b": 40},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "reversed"},
        "font": {"family": "system-ui, sans-serif"},
        "height": 360,
        "hovermode": "closest",
    }
    return {"data": [trace for trace in traces if trace["x"]], "layout": usual | layout}
