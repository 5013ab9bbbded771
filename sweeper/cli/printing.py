"""Tables and summaries for people, JSON for programs."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sweeper.api.study import Study
from sweeper.store.views import Trial
from sweeper.wording import duration_text, params_text, printable, score_text, size_text, value_text


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1 if sys.stdout.isatty() else None, allow_nan=False))


def say(line: str) -> None:
    click.echo(printable(line))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in [titles, *rows]]
    if not sys.stdout.isatty():  # one line for each row, for grep
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))
        return
    table = Table(box=None, pad_edge=False)
    for title in cells[0]:
        table.add_column(Text(title), overflow="fold")
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    Console().print(table)


def print_trials(trials: Sequence[Trial], metric: str) -> None:
    names = list(trials[0].params) if trials else []
    print_table(
        ["trial", "state", metric, "progress", *names, "time", "note"],
        (
            [
                trial.number,
                trial.state,
                score_text(trial.value),
                f"{trial.progress:.0%}",
                *(value_text(trial.params[name]) for name in names),
                duration_text(trial.seconds),
                (trial.reason or "").partition("\n")[0],
            ]
            for trial in trials
        ),
    )


def print_best(study: Study) -> None:
    from sweeper.results.verdict import sentences

    best, verdict = study.best(), study.verdict()
    untuned = verdict["baseline"] or {}
    say(f"Best: trial {best.number}  {params_text(best.params)}".rstrip())
    scores = {verdict["metric"]: best.value, "eval_loss": best.eval_loss, "perplexity": best.perplexity}
    if study.spec.command and verdict["metric"] != "perplexity":  # a script's loss may not be one of tokens
        del scores["perplexity"]
    for name, value in scores.items():
        if value is not None:
            say(
                f"  {name:<11} {score_text(value)}"
                + (f"  (untuned: {score_text(untuned[name])})" if name in untuned else "")
            )
    if best.weights:
        say(f"  {'weights':<11} {best.weights}")
    for line in [*sentences(study.record(), verdict, best.eval_loss), *verdict["warnings"]]:
        say(line)


def print_status(status: dict[str, Any]) -> None:
    counts = ", ".join(f"{count} {state}" for state, count in status["states"].items() if count)
    done = f"{status['done']} of {status['trials']} trials done"
    say(f"{status['study']} is {status['state']}: {done} ({counts or 'none begun'})")
    say(f"  Folder: {status['folder']}\n  Store: {status['storage']}")
    metric = status["metric"]
    if best := status["best"]:
        untuned = f" (untuned: {score_text(status['baseline'].get(metric))})" if status["baseline"] else ""
        say(f"  Best: trial {best['number']}, {metric} {score_text(best['value'])}{untuned}")
    for trial in status["running"]:
        say(f"  Running: trial {trial['number']} at {trial['progress']:.0%}  {params_text(trial['params'])}")
    for driver in status["drivers"]:
        say(f"  Driver: process {driver['pid']} on {driver['host']}")
    for job in status["jobs"]:
        say(f"  Slurm job {job['id']}: {job['state']}" + (f" ({job['reason']})" if job["reason"] else ""))
    if status["seconds_left"] is not None:
        say(f"  About {duration_text(status['seconds_left'])} of work is left.")


def print_plan(plan: dict[str, Any]) -> None:
    say(f"{plan['parameters']:,} parameters; quantization {plan['quantization']}, dtype {plan['dtype']}.")
    say(f"Longest example: {plan['longest']:,} tokens ({plan['longest_from']}).")
    say(f"Each device has {size_text(plan['device_bytes'])}. Trials at once: {plan['trials_at_once']}.")
    for found in plan["extremes"]:
        parts = ", ".join(f"{name} {size_text(size)}" for name, size in found["estimated_parts"].items() if size)
        split = f"{found['ranks']} ranks x micro-batch {found['micro_batch_size']} x {found['accumulation']} passes"
        say(f"\n{params_text(found['params']) or 'The one trial'}")
        say(f"  {found['trainable_parameters']:,} parameters train. A batch of {found['batch_size']}: {split}.")
        fits = "fits" if found["fits"] else "does not fit"
        say(f"  Estimated {size_text(found['estimated_bytes'])} a device, which {fits}: {parts}.")
    say("\nEstimates for the largest point:")
    words = {True: "yes", False: "no"}
    print_table(
        ["strategy", "offload", "micro-batch", "checkpointing", "memory", "fits"],
        (
            [
                *(found[name] for name in ("strategy", "offload", "micro_batch_size")),
                words[found["activation_checkpointing"]],
                size_text(found["estimated_bytes"]),
                words[found["fits"]],
            ]
            for found in plan["strategies"]
        ),
    )
