"""Commands that change a study, also while it runs."""

import sys
from typing import TYPE_CHECKING, Any

import click

from sweeper.cli import options
from sweeper.cli.printing.output import print_json
from sweeper.cli.printing.trials import print_added_trial
from sweeper.errors import InputError
from sweeper.wording import size_text

if TYPE_CHECKING:
    from sweeper.api.study import Study

_yes = click.option("-y", "--yes", is_flag=True, help="Do not ask.")


@click.command()
@options.study
@click.argument("number", metavar="[N]", type=int, required=False)
def stop(study: "Study", number: int | None) -> None:
    """Pause the study, or end trial N for good."""
    if number is None:
        outcome = "is pausing" if study.stop() else "is not running"
        click.echo(f"{study.name} {outcome}.")
    else:
        outcome = "is stopping" if study.stop(number) else "has already ended"
        click.echo(f"Trial {number} {outcome}.")


@click.command()
@options.study
@click.argument("values", metavar="NAME=VALUE...", nargs=-1, required=True)
@options.as_json
def enqueue(study: "Study", values: tuple[str, ...], as_json: bool) -> None:
    """Add a trial with these values; the rest are sampled."""
    number = study.enqueue(_parse_params(values))
    _announce(study, number, as_json)


def _parse_params(assignments: tuple[str, ...]) -> dict[str, Any]:
    from sweeper.spec.loading.document import parse_value

    params = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or name in params:
            raise InputError(f"{assignment}: write each name once, as name=value, such as learning_rate=3e-4.")
        params[name] = parse_value(text, assignment)
    return params


@click.command()
@options.study
@click.argument("number", metavar="N", type=int)
@options.as_json
def retry(study: "Study", number: int, as_json: bool) -> None:
    """Add a new trial with the values of trial N."""
    _announce(study, study.retry(number), as_json)


def _announce(study: "Study", number: int, as_json: bool) -> None:
    trial = study.trials()[number]
    if as_json:
        print_json(trial.to_dict())
    else:
        print_added_trial(study, trial)


@click.command()
@options.study
@options.as_json
def sync(study: "Study", as_json: bool) -> None:
    """Bring W&B up to date from the store."""
    synced = study.sync(say=lambda line: click.echo(line, err=True))
    if as_json:
        print_json(synced)
    else:
        click.echo(f"Uploaded {synced['uploaded']} runs and wrote {synced['written']} offline.")


@click.command()
@options.study
@click.option("--keep-top", type=click.IntRange(min=0), help="Keep this many trials' weights, not sweep.keep_top.")
@_yes
@options.as_json
def clean(study: "Study", keep_top: int | None, yes: bool, as_json: bool) -> None:
    """Free disk. Results, logs and paused trials' checkpoints stay. It asks before it removes the winner's weights."""
    if not yes and (number := study.winner_lost_by_clean(keep_top)) is not None:
        with options.aside(as_json):
            _ask(f"Delete the weights of trial {number}, the winner of {study.name}?")
    freed = study.clean(keep_top)
    if as_json:
        print_json({"freed_bytes": freed})
    else:
        click.echo(f"Freed {size_text(freed)}.")


@click.command()
@options.study
@_yes
def delete(study: "Study", yes: bool) -> None:
    """Remove a study, with its weights and logs."""
    status = study.status()
    if not yes:
        _ask(f"Delete {study.name}, its {status['done']} ended trials and {status['folder']}?")
    study.delete()
    click.echo(f"Deleted {study.name}.")


def _ask(question: str) -> None:
    """Raises unless the user answers yes."""
    click.echo(f"{question} [y/N] ", nl=False)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("Nothing was deleted. To delete without being asked, pass --yes.")
