"""The command that ships a trial."""

from typing import Any

import click

import sweeper
from sweeper.cli import options
from sweeper.cli.printing.export import print_export
from sweeper.cli.printing.output import print_json


@click.command()
@click.argument("name", metavar="STUDY", shell_complete=options.complete_study)
@click.argument("folder", metavar="DIR", type=click.Path())
@click.option("--trial", metavar="N", type=int, help="This trial, also if it is worse than the untuned model.")
@options.prefer
@click.option("--merge", is_flag=True, help="Merge the adapter into its base model, unquantised.")
@click.option("--push-to-hub", metavar="REPO", help="Also upload it, to a private repository.")
@click.option("--public", is_flag=True, help="Upload to a public repository, or create one.")
@options.common
def export(name: str, folder: str, as_json: bool, **settings: Any) -> None:
    """Write the winner's weights, tokenizer, model card and spec into DIR."""
    exported = sweeper.export(name, folder, **settings)
    if as_json:
        print_json(exported)
    else:
        print_export(exported)
