"""The options that commands share."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

import sweeper
from sweeper.errors import SweeperError

storage = click.option("--storage", metavar="URL", help="The database. Beats $SWEEPER_STORAGE, which beats the spec.")
overrides = click.option(
    "--set", "overrides", metavar="A.B=VALUE", multiple=True, help="Change one setting; repeatable."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
trials = click.option("--trials", type=click.IntRange(min=1), help="The study's total of trials; it is remembered.")
budget = click.option(
    "--budget",
    metavar="N|TIME",
    help="The study's total of training: full trials, or device time such as 12h; it is remembered.",
)
prefer = click.option(
    "--prefer",
    metavar="NAME",
    help="Among the trials tied with the winner, the best on a metric, seconds, parameters or trainable_parameters.",
)
llama_cpp = click.option("--llama-cpp", metavar="DIR", help="Where llama.cpp's programs are, if not on PATH.")
spec = click.argument("spec", type=click.Path())


def common(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--storage`, `--set` and `--json`."""
    return storage(overrides(as_json(command)))


def aside(as_json: bool) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which, under `--json`, progress goes to standard error."""
    if as_json:
        return contextlib.redirect_stdout(sys.stderr)
    return contextlib.nullcontext()


def complete_study(context: click.Context, parameter: click.Parameter, begun: str) -> list[Any]:
    """Offers the shell the studies whose names begin so, or else files."""
    from sweeper.store.database import Database, choose_url
    from sweeper.store.studies import main_studies

    names = []
    with contextlib.suppress(SweeperError):  # also for a store that needs migrating, which a key press must not do
        stores = main_studies(Database(choose_url(context.params.get("storage"))))
        names = [store.name for store in stores if store.name.startswith(begun)]
    return names or [CompletionItem(begun, type="file")]


def study(command: Callable[..., None]) -> Callable[..., None]:
    """Takes STUDY, `--storage` and `--set`, and hands the command the opened study."""

    @click.argument("study", shell_complete=complete_study)
    @storage
    @overrides
    @functools.wraps(command)
    def opened(study: str, storage: str | None, overrides: tuple[str, ...], **rest: Any) -> None:
        command(sweeper.open_study(study, storage, overrides=overrides), **rest)

    return opened
