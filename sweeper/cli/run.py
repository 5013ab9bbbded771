"""Commands that train."""

from collections.abc import Callable
from typing import Any

import click

import sweeper
from sweeper.cli import options
from sweeper.cli.printing import print_best, print_json, say
from sweeper.wording import duration_text, size_text


@click.command()
@options.spec
@click.option("--smoke", is_flag=True, help="Only try the extremes for a few steps, and project the hours and disk.")
@options.trials
@options.budget
@options.common
def run(spec: str, smoke: bool, as_json: bool, **settings: Any) -> None:
    """Start or continue the study that SPEC describes."""
    if smoke:
        return _smoke(spec, as_json, {name: settings[name] for name in ("overrides", "trials", "budget")})
    _finish(lambda: sweeper.run(spec, **settings), as_json)


@click.command()
@click.argument("study", shell_complete=options.complete_study)
@options.trials
@options.budget
@options.common
def resume(study: str, as_json: bool, **settings: Any) -> None:
    """Continue a study from its stored spec."""
    _finish(lambda: sweeper.resume(study, **settings), as_json)


@click.command()
@options.spec
@click.option("--dry-run", is_flag=True, help="Only print the batch script.")
@options.trials
@options.budget
@options.common
def submit(spec: str, dry_run: bool, as_json: bool, **settings: Any) -> None:
    """Run the study on Slurm, in a job that requeues itself until it is done."""
    from sweeper.api.submit import batch_script

    if dry_run:
        script = batch_script(spec, **settings)
        return print_json({"script": script}) if as_json else click.echo(script, nl=False)
    job = sweeper.submit(spec, **settings)
    print_json({"job": job}) if as_json else click.echo(job)


def _smoke(spec: str, as_json: bool, settings: dict[str, Any]) -> None:

    with options.aside(as_json):
        found = sweeper.smoke(spec, **settings)
    if as_json:
        return print_json(found)
    each, whole = duration_text(found["projected_trial_seconds"]), duration_text(found["projected_seconds"])
    say(f"Peak memory: {size_text(max(run['peak_memory_bytes'] or 0 for run in found['runs']))} on a device.")
    say(f"Projected: {each} a trial, and {whole} for {found['trials']} trials if none is stopped early.")
    disk, free = size_text(found["projected_disk_bytes"]), size_text(found["free_disk_bytes"])
    say(f"Projected disk: up to {disk}, with {free} free.")


def _finish(work: Callable[[], Any], as_json: bool) -> None:

    with options.aside(as_json):
        study = work()
    status = study.status()
    if as_json:
        print_json(status)
    elif status["states"]["complete"]:
        print_best(study)
