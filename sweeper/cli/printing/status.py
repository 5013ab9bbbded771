"""Prints how far one study is, or all the studies in a store."""

from typing import Any

from sweeper.cli.printing.output import print_table, say
from sweeper.wording import Spending, duration_text, names_text, params_text, score_text, spending_text


def print_studies(statuses: list[dict[str, Any]]) -> None:
    if not statuses:
        say("No studies here. Start one with sweeper run, or pass --storage.")
        return
    print_table(["study", "state", "trials", "metric", "best", "model", "data"], map(_study_row, statuses))


def _study_row(status: dict[str, Any]) -> list[str]:
    best = status["best"] or {}
    return [
        status["study"],
        status["state"],
        f"{status['done']}/{status['trials']}",
        status["metric"],
        score_text(best.get("value")),
        names_text(status["models"]),
        names_text(status["data"]),
    ]


def print_status(status: dict[str, Any]) -> None:
    counts = ", ".join(f"{count} {state}" for state, count in status["states"].items() if count)
    done = f"{status['done']} of {status['trials']} trials done"
    say(f"{status['study']} is {status['state']}: {done} ({counts or 'none begun'})")
    say(f"  Folder: {status['folder']}")
    say(f"  Store: {status['storage']}")
    if status["budget"] is not None:
        spending = Spending(budget=status["budget"], spent=status["spent"], budget_unit=status["budget_unit"])
        say(f"  Budget: {spending_text(spending)}")
    if status["parked"]:
        say(f"  Parked: {status['parked']} of the paused trials, which may yet be promoted")
    if status["best"]:
        _print_best_so_far(status)
    _print_activity(status)
    if status["seconds_left"] is not None:
        say(f"  About {duration_text(status['seconds_left'])} of work is left.")


def _print_best_so_far(status: dict[str, Any]) -> None:
    best = status["best"]
    metric = status["metric"]
    line = f"  Best: trial {best['number']}, {metric} {score_text(best['value'])}"
    if status["baseline"]:
        line += f" (untuned: {score_text(status['baseline'].get(metric))})"
    say(line)


def _print_activity(status: dict[str, Any]) -> None:
    """Prints the trials that run, their drivers, and the study's jobs."""
    for trial in status["running"]:
        say(f"  Running: trial {trial['number']} at {trial['progress']:.0%}  {params_text(trial['params'])}")
    for place in status["devices"]:
        if len(place["trials"]) > 1:
            say(f"  Sharing {place['devices']} on {place['host']}: trials {', '.join(map(str, place['trials']))}")
    for driver in status["drivers"]:
        say(f"  Driver: process {driver['pid']} on {driver['host']}")
    for job in status["jobs"]:
        line = f"  Slurm job {job['id']}: {job['state']}"
        if job["reason"]:
            line += f" ({job['reason']})"
        say(line)
