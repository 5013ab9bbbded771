"""Commands that train."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from sweeper.cli import options

if TYPE_CHECKING:
    from sweeper.api.study import Study


@click.command()
@click.argument("spec", type=click.Path())
@click.option("--smoke", is_flag=True, help="Only try the extremes for a few steps, and project the hours and disk.")
@options.trials
@options.storage
@options.overrides
@options.as_json
def run(spec: str, smoke: bool, as_json: bool, **settings: Any) -> None:
    """Start or continue the study that SPEC describes."""
    from sweeper.api import run as api

    if smoke:
        return _smoke(spec, as_json, settings["overrides"], settings["trials"])
    _finish(lambda: api.run(spec, **settings), as_json)


@click.command()
@click.argument("study", shell_complete=options.complete_study)
@options.trials
@options.storage
@options.overrides
@options.as_json
def resume(study: str, as_json: bool, **settings: Any) -> None:
    """Continue a study from its stored spec."""
    from sweeper.api import run as api

    _finish(lambda: api.resume(study, **settings), as_json)


@click.command()
@click.argument("spec", type=click.Path())
@click.option("--dry-run", is_flag=True, help="Only print the batch script.")
@options.trials
@options.storage
@options.overrides
@options.as_json
def submit(spec: str, dry_run: bool, as_json: bool, **settings: Any) -> None:
    """Run the study on Slurm, in a job that requeues itself until it is done."""
    from sweeper.api import submit as api
    from sweeper.cli.printing import print_json

    if dry_run:
        script = api.batch_script(spec, **settings)
        return print_json({"script": script}) if as_json else click.echo(script, nl=False)
    job = api.submit(spec, **settings)
    print_json({"job": job}) if as_json else click.echo(job)


def _smoke(spec: str, as_json: bool, overrides: tuple[str, ...], trials: int | None) -> None:
    from sweeper.api.smoke import smoke
    from sweeper.cli.printing import print_json, say
    from sweeper.wording import duration_text, size_text

    with options.aside(as_json):
        found = smoke(spec, overrides=overrides, trials=trials)
    if as_json:
        return print_json(found)
    each, whole = duration_text(found["projected_trial_seconds"]), duration_text(found["projected_seconds"])
    say(f"Peak memory: {size_text(max(run['peak_memory_bytes'] or 0 for run in found['runs']))} on a device.")
    say(f"Projected: {each} a trial, and {whole} for {found['trials']} trials if none is stopped early.")
    disk, free = size_text(found["projected_disk_bytes"]), size_text(found["free_disk_bytes"])
    say(f"Projected disk: up to {disk}, with {free} free.")


def _finish(work: Callable[[], "Study"], as_json: bool) -> None:
    from sweeper.cli.printing import print_best, print_json

    with options.aside(as_json):
        study = work()
    status = study.status()
    if as_json:
        print_json(status)
    elif status["best"]:
        print_best(study)
