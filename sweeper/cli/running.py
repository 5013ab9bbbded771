"""Commands that train."""

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from sweeper.cli import options

if TYPE_CHECKING:
    from sweeper.api.study import Study


@click.command()
@click.argument("spec")
@options.trials
@options.storage
@options.overrides
@options.as_json
def run(spec: str, as_json: bool, **settings: Any) -> None:
    """Start or continue the study that SPEC describes."""
    from sweeper.api import running

    _finish(lambda: running.run(spec, **settings), as_json)


@click.command()
@click.argument("study")
@options.trials
@options.storage
@options.overrides
@options.as_json
def resume(study: str, as_json: bool, **settings: Any) -> None:
    """Continue a study from its stored spec."""
    from sweeper.api import running

    _finish(lambda: running.resume(study, **settings), as_json)


def _finish(work: Callable[[], "Study"], as_json: bool) -> None:
    from sweeper.cli.printing import print_best, print_json

    with contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext():
        study = work()
    status = study.status()
    if as_json:
        print_json(status)
    elif status["best"]:
        print_best(study)
