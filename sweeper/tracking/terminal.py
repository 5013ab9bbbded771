"""A live table on a terminal or in a notebook, plain lines anywhere else."""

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
        console = Console(file=stream)
        is_live = stream is not None and stream.isatty() and not console.is_dumb_terminal
        self.live = Live(console=console, auto_refresh=False, transient=True) if is_live else None
        self.cell = notebook.CellDisplay() if stream is not None and notebook.is_kernel() else None
        self.lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.picture: Group | None = None
        self.drawn = 0.0
        self.thread = threading.Thread(target=self._write, daemon=True)

    def __enter__(self) -> Self:
        self.thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.lines.put(None)
        self.thread.join(timeout=5)

    def say(self, line: str, routine: bool = False) -> None:
        """A `routine` line is left out where the table shows the same."""
        if not (routine and (self.live or self.cell)):
            self.lines.put(printable(re.sub(r"^Trial(?= \d)", self.noun, line)))

    def evaluated(self, spec: Spec, trial: TrialRecord, known: int) -> None:
        metric = spec.sweep.metric
        for point in trial.history[known:]:
            if metric in point.scores and point.progress < 1:
                score = score_text(point.scores[metric])
                self.say(f"Trial {trial.number} at {point.progress:.0%}: {metric} {score}", routine=True)

    def show(self, study: StudyRecord, trials: Callable[[], list[TrialRecord]], slots: int) -> None:
        if (self.live or self.cell) and time.monotonic() - self.drawn > _REDRAW_SECONDS:
            self.drawn, self.picture = time.monotonic(), picture(study, trials(), slots)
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
    spec = study.spec
    metric = spec.sweep.metric
    table = Table(box=None, header_style="bold", pad_edge=False)
    for title in ("trial", "devices", "progress", "", "loss", metric, "time"):
        table.add_column(Text(title), no_wrap=True, min_width=len(title))
    table.add_column("values", overflow="fold")
    for trial in [trial for trial in trials if trial.state == "running"][:_MOST_ROWS]:
        score = trial.history[-1].scores.get(metric) if trial.history else None
        cells = (f"{trial.progress:.0%}", score_text(trial.latest.get("train_loss")), score_text(score))
        texts = map(Text, (*cells, duration_text(trial.seconds), printable(params_text(trial.params))))
        table.add_row(
            str(trial.number), Text(trial.spans[-1].devices), ProgressBar(1, trial.progress, width=10), *texts
        )
    parts = [f"{sum(not trial.is_open for trial in trials)} of {planned(study, trials)} trials done"]
    if parked := sum(trial.parked for trial in trials):
        parts.append(f"{parked} parked")
    if study.budget is not None:
        parts.append(spending_text(spending(study, trials)))
    if best := contenders(study, trials)[:1]:
        parts.append(f"best {score_text(best[0].value)} (trial {best[0].number})")
    if untuned := shown_variant(study, None).baseline:
        parts.append(f"untuned {score_text(untuned.get(metric))}")
    if (left := seconds_left(study, trials, slots)) is not None:
        parts.append(f"about {duration_text(left)} left")
    return Group(table, Text(", ".join(parts), style="bold"))
