"""The report's charts, as the JSON that plotly.js draws."""

import html
import itertools
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sweeper.search.importance import importances
from sweeper.search.trials import curve
from sweeper.spec.settings import Spec
from sweeper.spec.space import Dimension, Range, is_ordered
from sweeper.store.records import TrialRecord
from sweeper.store.views import scores_of
from sweeper.wording import params_text, value_text

Figure = dict[str, Any]
COLOURS = {"winner": "#d9480f", "complete": "#1c64b8", "ended early": "#9aa3ad", "broken": "#7b2d8e"}


def _label(text: str) -> str:
    """plotly reads tags in its labels, links included."""
    return html.escape(text if len(text) <= 200 else text[:200] + "…", quote=False)


def _kind(trial: TrialRecord, winner: int | None) -> str:
    if trial.state == "complete":
        return "winner" if trial.number == winner else "complete"
    return "broken" if trial.state in ("diverged", "oom", "failed") else "ended early"


class Figures:
    def __init__(self, spec: Spec, trials: Sequence[TrialRecord], winner: int | None, untuned: float | None) -> None:
        self.spec, self.trials, self.untuned = spec, trials, untuned
        self.space = spec.space
        self.metric, self.of_cost = _label(spec.sweep.metric), spec.objective.score
        # The winner is drawn last, on top. A diverged trial's scores would flatten all the others.
        self.kinds = {kind: [trial for trial in trials if _kind(trial, winner) == kind] for kind in reversed(COLOURS)}
        self.scored = {
            kind: [trial for trial in own if curve(spec, trial)] for kind, own in self.kinds.items() if kind != "broken"
        }

    def score(self, trial: TrialRecord) -> float:
        return self.of_cost(curve(self.spec, trial)[-1][1]) if trial.value is None else trial.value

    def lines(self, kind: str, paths: list[tuple[TrialRecord, list[Any], list[Any]]], mode: str) -> Figure:
        """All of a kind's trials in one trace, which keeps a thousand of them quick to draw."""
        xs, ys, texts = [], [], []
        for trial, x, y in paths:
            xs += [*x, None]
            ys += [*y, None]
            texts += [_label(f"trial {trial.number}: {params_text(trial.params)}")] * len(x) + [None]
        style = {"color": COLOURS[kind], "width": 3 if kind == "winner" else 1.2}
        marker = {"color": COLOURS[kind], "size": 11 if kind == "winner" and mode == "markers" else 6}
        opacity = 1 if kind == "winner" else max(0.15, min(0.9, 6 / math.sqrt(len(paths) or 1)))
        shown = {"name": kind, "mode": mode, "line": style, "marker": marker, "opacity": opacity}
        return {"x": xs, "y": ys, "text": texts, "hoverinfo": "text+y", **shown}

    def curves(self) -> Figure:
        data = []
        for kind, trials in self.scored.items():
            points = [(trial, curve(self.spec, trial)) for trial in trials]
            paths = [(trial, [at for at, _ in own], [self.of_cost(value) for _, value in own]) for trial, own in points]
            data.append(self.lines(kind, paths, "lines+markers"))
        if self.untuned is not None:
            line = {"dash": "dot", "color": "#333", "width": 1}
            data.append({"x": [0, 1], "y": [self.untuned] * 2, "mode": "lines", "name": "untuned", "line": line})
        return _figure(data, {"title": {"text": "share of its examples seen"}, "tickformat": ".0%"}, self.metric)

    def against(self, name: str) -> Figure:
        dimension = self.space[name]
        is_number = _is_number(dimension, [trial.params[name] for trial in self.trials if name in trial.params])
        place = (lambda value: value) if is_number else lambda value: _label(value_text(value))
        data = [
            self.lines(
                kind,
                [(trial, [place(trial.params[name])], [self.score(trial)]) for trial in trials if name in trial.params],
                "markers",
            )
            for kind, trials in self.scored.items()
        ]
        axis: Figure = {"title": {"text": _label(name)}, "type": "category", "exponentformat": "e"}
        if is_number:
            axis["type"] = "log" if _is_log(dimension) else "linear"
            axis |= {} if isinstance(dimension, Range) else {"tickvals": dimension}
        if isinstance(dimension, Range) and dimension.log:
            axis |= {"dtick": "D2", "tickformat": ".0e"} if dimension.high < 1 else {}
        return _figure(data, axis, self.metric, showlegend=False, height=260)

    def trade_off(self, other: str, front: Sequence[int]) -> Figure:
        def placed(trials: Sequence[TrialRecord]) -> list[tuple[TrialRecord, list[Any], list[Any]]]:
            return [
                (trial, [scores_of(trial).get(other)], [trial.value]) for trial in trials if trial.value is not None
            ]

        best = sorted(placed([each for each in self.trials if each.number in front]), key=lambda each: each[2])
        line: Figure = {"x": [x for _, (x,), _ in best], "y": [y for _, _, (y,) in best], "name": "Pareto front"}
        line |= {"line": {"dash": "dot", "color": "#333", "width": 1}, "marker": {"symbol": "circle-open", "size": 16}}
        data = [self.lines(kind, placed(trials), "markers") for kind, trials in self.scored.items()]
        return _figure(
            [line | {"mode": "lines+markers", "hoverinfo": "skip"}, *data],
            {"title": {"text": _label(other)}},
            self.metric,
        )

    def parallel(self) -> Figure:
        trials = list(itertools.chain(*self.scored.values()))
        columns = [[trial.params.get(name, "unused") for trial in trials] for name in self.space]
        axes = [_axis(dimension, column) for dimension, column in zip(self.space.values(), columns, strict=True)]
        axes.append(_axis(Range(low=0, high=1), [self.score(trial) for trial in trials]))
        rows = {trial.number: [heights[index] for heights, _ in axes] for index, trial in enumerate(trials)}
        data = [
            self.lines(kind, [(trial, list(range(len(axes))), rows[trial.number]) for trial in own], "lines")
            | {"hoverinfo": "text"}
            for kind, own in self.scored.items()
        ]
        notes = [
            {"x": x, "y": y, "text": _label(text), "showarrow": False, "bgcolor": "rgba(255,255,255,.85)"}
            for x, (_, ticks) in enumerate(axes)
            for y, text in ticks
        ]
        names = [*map(_label, self.space), self.metric]
        axis: Figure = {"tickvals": list(range(len(axes))), "ticktext": names, "range": [-0.3, len(axes) - 0.7]}
        figure = _figure(data, axis | {"gridcolor": "#555", "zeroline": False}, "", annotations=notes)
        figure["layout"]["yaxis"] = {"visible": False}
        return figure

    def importance(self) -> tuple[str, Figure] | None:
        if not self.spec.search or not (found := importances(self.spec, self.trials)):
            return None
        at, count, shares = found
        bars: Figure = {"type": "bar", "orientation": "h", "marker": {"color": COLOURS["complete"]}}
        bars |= {"x": list(shares.values())[::-1], "y": [_label(name) for name in reversed(shares)]}
        figure = _figure([bars], {"tickformat": ".0%"}, "", showlegend=False, height=70 + 34 * len(shares))
        return f"PED-ANOVA over the {count} trials that reached {at:.0%}, by their score there.", figure

    def timeline(self) -> Figure:
        data, lanes = [], set()
        for kind, trials in self.kinds.items():
            spans = [(trial, span) for trial in trials for span in trial.spans]
            names = [_label(f"{span.host} {span.devices}") for _, span in spans]
            lanes |= set(names)
            bars = {"type": "bar", "orientation": "h", "name": kind, "y": names, "textposition": "none"}
            data.append(
                bars
                | {
                    "base": [datetime.fromtimestamp(span.start, UTC).strftime("%F %T.%f") for _, span in spans],
                    "x": [1000 * (span.end - span.start) for _, span in spans],
                    "text": [f"trial {trial.number}: {trial.state}" for trial, _ in spans],
                    "hoverinfo": "text",
                    "marker": {"color": COLOURS[kind], "line": {"color": "#fff", "width": int(len(self.trials) < 200)}},
                }
            )
        axis = {"type": "date", "title": {"text": "UTC"}}
        return _figure(data, axis, "", barmode="overlay", height=150 + 24 * len(lanes))


def _is_number(dimension: Dimension, values: list[Any]) -> bool:
    return is_ordered(values) and (isinstance(dimension, Range) or is_ordered(dimension))


def _is_log(dimension: Dimension) -> bool:
    return dimension.log if isinstance(dimension, Range) else min(dimension) > 0


def _axis(dimension: Dimension, values: list[Any]) -> tuple[list[float], list[tuple[float, str]]]:
    """Each value's height from 0 to 1, and the heights to label."""
    if _is_number(dimension, values):
        scaled = [math.log(value) for value in values] if _is_log(dimension) and min(values) > 0 else values
    else:
        order = sorted(values, key=lambda value: (value, "") if is_ordered([value]) else (-math.inf, value_text(value)))
        texts = list(dict.fromkeys(map(value_text, order)))
        scaled = [texts.index(value_text(value)) for value in values]
    low, high = min(scaled), max(scaled)
    heights = [(value - low) / (high - low) if high > low else 0.5 for value in scaled]
    ticks = sorted(
        {
            (height, f"{value:.6g}" if isinstance(value, float) else value_text(value)[:24])
            for height, value in zip(heights, values, strict=True)
        }
    )
    return heights, ticks if len(ticks) <= 6 and not isinstance(dimension, Range) else [ticks[0], ticks[-1]]


def _figure(data: list[Figure], x_axis: dict[str, Any], y_title: str, **more: Any) -> Figure:
    layout = {
        "xaxis": x_axis | {"automargin": True},
        "yaxis": {"title": {"text": y_title}, "automargin": True, "zeroline": False},
        "margin": {"l": 50, "r": 16, "t": 30, "b": 40},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "reversed"},
        "font": {"family": "system-ui, sans-serif"},
        "height": 360,
        "hovermode": "closest",
    }
    return {"data": [trace for trace in data if trace["x"]], "layout": layout | more}
