"""Commands that train."""

from typing import TYPE_CHECKING, Any

import click

import sweeper
from sweeper.cli import options
from sweeper.cli.printing.estimates import print_projection
from sweeper.cli.printing.output import print_json

if TYPE_CHECKING:
    from sweeper.api.study import Study


@click.command()
@options.spec
@click.option("--smoke", is_flag=True, help="Only try the extremes for a few steps, and project the hours and disk.")
@options.trials
@options.budget
@options.common
def run(spec: str, smoke: bool, as_json: bool, **settings: Any) -> None:
    """Start or continue the study that SPEC describes."""
    if smoke:
        _smoke(spec, as_json, overrides=settings["overrides"], trials=settings["trials"], budget=settings["budget"])
        return
    with options.aside(as_json):
        study = sweeper.run(spec, **settings)
    _print_outcome(study, as_json)


@click.command()
@click.argument("study", shell_complete=options.complete_study)
@options.trials
@options.budget
@options.common
def resume(study: str, as_json: bool, **settings: Any) -> None:
    """Continue a study from its stored spec."""
    with options.aside(as_json):
        resumed = sweeper.resume(study, **settings)
    _print_outcome(resumed, as_json)


@click.command()
@options.spec
@click.option("--dry-run", is_flag=True, help="Only print the batch script.")
@options.trials
@options.budget
@options.common
def submit(spec: str, dry_run: bool, as_json: bool, **settings: Any) -> None:
    """Run the study on Slurm, in a job that requeues itself until it is done."""
    if dry_run:
        _print_batch_script(spec, as_json, **settings)
        return
    job = sweeper.submit(spec, **settings)
    if as_json:
        print_json({"job": job})
    else:
        click.echo(job)


def _print_batch_script(spec: str, as_json: bool, **settings: Any) -> None:
    from sweeper.api.submit import batch_script

    script = batch_script(spec, **settings)
    if as_json:
        print_json({"script": script})
    else:
        click.echo(script, nl=False)


def _smoke(spec: str, as_json: bool, **settings: Any) -> None:
    with options.aside(as_json):
        projection = sweeper.smoke(spec, **settings)
    if as_json:
        print_json(projection)
    else:
        print_projection(projection)


def _print_outcome(study: "Study", as_json: bool) -> None:
    """Prints the study's status for a program, or its winner for a person."""
    from sweeper.cli.printing.best import print_best

    status = study.status()
    if as_json:
        print_json(status)
    elif status["states"]["complete"]:
        print_best(study, most_classes=10)
