"""Prints a study's trials, and a trial's log."""

import sys
import time
from typing import TYPE_CHECKING

import click

from sweeper.cli.printing.output import print_table, say
from sweeper.wording import duration_text, params_text, score_text, value_text

if TYPE_CHECKING:
    from sweeper.api.study import Study
    from sweeper.spec.settings import Spec
    from sweeper.store.views import Trial


def other_metrics(spec: "Spec") -> list[str]:
    """Returns the metrics to show beside the study's own.

    `bits_per_byte` says no more than the loss, so it is left out unless the spec asks for it.
    """
    built_in = [name for name in spec.train.task.metrics if name != "bits_per_byte"]
    names = dict.fromkeys([*spec.sweep.other_metrics, *spec.sweep.limits, *built_in, *spec.metrics])
    return [name for name in names if name != spec.sweep.metric]


def print_trials(study: "Study") -> None:
    trials = study.trials()
    spec = study.spec
    hyperparameters = list(dict.fromkeys(name for trial in trials for name in trial.params))
    metrics = other_metrics(spec)
    titles = ["trial", "state", spec.sweep.metric, "progress", *hyperparameters, *metrics, "time", "note"]
    print_table(titles, [_row(trial, hyperparameters, metrics) for trial in trials])


def _row(trial: "Trial", hyperparameters: list[str], metrics: list[str]) -> list[str]:
    scores = trial.to_dict() | trial.metrics
    note = trial.past_limit or trial.reason or ""
    return [
        str(trial.number),
        "parked" if trial.parked else trial.state,
        score_text(trial.value),
        f"{trial.progress:.0%}",
        *(value_text(trial.params.get(name, "-")) for name in hyperparameters),
        *(score_text(scores.get(name)) for name in metrics),
        duration_text(trial.seconds),
        note.partition("\n")[0],
    ]


def print_trials_csv(study: "Study") -> None:
    from sweeper.results.spreadsheet import trials_csv

    text = trials_csv(study.trials())
    # Without the byte-order mark, Excel does not read it as UTF-8.
    click.echo(text.encode("utf-8-sig", "replace"), nl=False)


def print_added_trial(study: "Study", trial: "Trial") -> None:
    say(f"Added trial {trial.number}: {params_text(trial.params)}")
    if not study.snapshot().drivers:
        say(f"Run it with: sweeper resume {study.argument}")


def print_log(study: "Study", number: int, rank: int, *, follow: bool) -> None:
    """Prints a rank's log. With `follow`, it goes on until the trial stops running."""
    path = study.log_path(number, rank)
    bytes_shown = 0
    while True:
        goes_on = follow and study.trials()[number].state in ("waiting", "running")
        if follow:
            time.sleep(0.5)  # The driver logs how a trial ended just after it has stored that.
        if path.exists():
            with path.open("rb") as log:
                log.seek(bytes_shown)
                bytes_shown += sys.stdout.buffer.write(log.read())
            sys.stdout.flush()
        if not goes_on:
            return
