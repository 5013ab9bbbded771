"""The command that ships a trial."""

from typing import Any

import click

import sweeper
from sweeper.cli import options
from sweeper.cli.printing import print_answers, print_json, say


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
    done = sweeper.export(name, folder, **settings)
    if as_json:
        return print_json(done)
    say(f"Exported trial {done['trial']} to {done['folder']}")
    for note in done["notes"]:
        say(f"  {note}")
    if done["merged_into"]:
        say(f"  Merged into the {done['merged_into']} base model.")
        for metric, key in ({done["metric"]: "value"} | {"eval_loss": "eval_loss"}).items():
            say(f"  {metric} {done[key]:.4f} before merging, {done[f'merged_{key}']:.4f} after")
    if done["pushed_to"]:
        say(f"  Uploaded to {done['pushed_to']}")
    for sample in done["samples"]:
        print_answers(sample, {})
