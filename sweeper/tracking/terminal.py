"""Shows a live table on a terminal or in a notebook, and plain lines anywhere else."""

import contextlib
import queue
import re
import threading
import time
from collections.abc import Callable
from typing import IO, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sweeper.protocol import curves
from sweeper.search.budget import planned, seconds_left, spending
from sweeper.spec.settings import Spec
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import contenders, shown_variant
from sweeper.tracking import notebook
from sweeper.wording import duration_text, params_text, printable, score_text, spending_text

_REDRAW_SECONDS = 0.5
_MOST_ROWS = 16


class Screen:
    """Writes from a thread of its own: a frozen terminal or a closed pipe must not reach the driver."""

    def __init__(self, stream: IO[str] | None, noun: str = "Trial") -> None:
        """`noun` is what the driver's lines call a trial: a child study's are not trials."""
        self.stream = stream
        self.noun = noun
        self.live: Live | None = None
        self.cell: notebook.CellDisplay | None = None
        if stream is not None:
            console = Console(file=stream)
            if stream.isatty() and not console.is_dumb_terminal:
                self.live = Live(console=console, auto_refresh=False, transient=True)
            if notebook.is_kernel():
                self.cell = notebook.CellDisplay()
        self.lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.picture: Group | None = None
        self.drawn_at = 0.0
        self.thread = threading.Thread(target=self._write, daemon=True)

    def __enter__(self) -> Self:
        self.thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.lines.put(None)
        self.thread.join(timeout=5)

    @property
    def has_table(self) -> bool:
        return self.live is not None or self.cell is not None

    def say(self, line: str, routine: bool = False) -> None:
        """Writes a line. A `routine` one is left out where the table shows the same."""
        if routine and self.has_table:
            return
        self.lines.put(printable(re.sub(r"^Trial(?= \d)", self.noun, line)))

    def evaluated(self, spec: Spec, trial: TrialRecord, known: int) -> None:
        """Tells of the trial's evaluations after the first `known`, except for the one at its end."""
        metric = spec.sweep.metric
        for point in trial.history[known:]:
            if metric in point.scores and point.progress < 1:
                score = score_text(point.scores[metric])
                self.say(f"Trial {trial.number} at {point.progress:.0%}: {metric} {score}", routine=True)

    def show(self, study: StudyRecord, trials: Callable[[], list[TrialRecord]], slots: int) -> None:
        """Redraws the table if it is time to. Only then are the trials read."""
        if not self.has_table or time.monotonic() - self.drawn_at <= _REDRAW_SECONDS:
            return
        self.drawn_at = time.monotonic()
        self.picture = picture(study, trials(), slots)
        if self.cell:
            self.cell.show(self.picture)

    def clear(self) -> None:
        if self.cell:
            self.cell.show(None)
        self.picture = None

    def _write(self) -> None:
        while True:
            try:
                line = self.lines.get(timeout=_REDRAW_SECONDS)
            except queue.Empty:
                line = ""
            with contextlib.suppress(OSError, ValueError, SystemExit):  # rich exits on a broken pipe
                self._draw(line)
            if line is None:
                return

    def _draw(self, line: str | None) -> None:
        """Writes the line, if there is one, and redraws the table. None ends the table."""
        if self.live is None:
            if line and self.stream:
                print(line, file=self.stream, flush=True)
            return
        if line:
            self.live.console.print(Text(line), soft_wrap=True)
        if line is None or self.picture is None:
            self.live.stop()
        else:
            self.live.start()
            self.live.update(self.picture, refresh=True)


def picture(study: StudyRecord, trials: list[TrialRecord], slots: int) -> Group:
    """Returns the table of running trials, with a line on the whole study below it."""
    table = _running_table(study.spec, trials)
    return Group(table, Text(_progress_line(study, trials, slots), style="bold"))


def _running_table(spec: Spec, trials: list[TrialRecord]) -> Table:
    metric = spec.sweep.metric
    of_steps = {"loss": "train_loss"}
    if spec.train.task.learns_from_rewards:  # whose loss says nothing
        of_steps = {"sampled": curves.REWARD, "no signal": curves.NO_SIGNAL}
    table = Table(box=None, header_style="bold", pad_edge=False)
    for title in ("trial", "devices", "progress", "", *of_steps, metric, "time"):
        table.add_column(Text(title), no_wrap=True, min_width=len(title))
    table.add_column("values", overflow="fold")
    running = [trial for trial in trials if trial.state == "running"]
    for trial in running[:_MOST_ROWS]:
        score = trial.history[-1].scores.get(metric) if trial.history else None
        table.add_row(
            str(trial.number),
            Text(trial.spans[-1].devices),
            ProgressBar(1, trial.progress, width=10),
            Text(f"{trial.progress:.0%}"),
            *(Text(score_text(trial.latest.get(name))) for name in of_steps.values()),
            Text(score_text(score)),
            Text(duration_text(trial.seconds)),
            Text(printable(params_text(trial.params))),
        )
    return table


def _progress_line(study: StudyRecord, trials: list[TrialRecord], slots: int) -> str:
    done = sum(not trial.is_open for trial in trials)
    parts = [f"{done} of {planned(study, trials)} trials done"]
    if parked := sum(trial.parked for trial in trials):
        parts.append(f"{parked} parked")
    if study.budget is not None:
        parts.append(spending_text(spending(study, trials)))
    if order := contenders(study, trials):
        parts.append(f"best {score_text(order[0].value)} (trial {order[0].number})")
    if untuned := shown_variant(study, None).baseline:
        parts.append(f"untuned {score_text(untuned.get(study.spec.sweep.metric))}")
    if (left := seconds_left(study, trials, slots)) is not None:
        parts.append(f"about {duration_text(left)} left")
    return ", ".join(parts)
