"""The command that writes a first spec."""

import shlex
from pathlib import Path

import click

from sweeper.cli.printing import say


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--model", help="A Hub id or a folder.")
@click.option("--data", type=click.Path(), help="A file, a glob, a folder or a Hub id.")
@click.option("--columns", metavar="ROLE=COLUMN,...", default="", help="Such as prompt=mr,completion=ref.")
@click.option(
    "--from",
    "config",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="An Axolotl, LLaMA-Factory or TRL config, to be the first trial.",
)
@click.option("--gpus", type=click.IntRange(1, 100_000), help="How many that config ran on. Default: those here, or 1.")
@click.option(
    "--objective", type=click.Choice(["sft", "dpo", "orpo", "reward"]), help="The trainer that a TRL config is for."
)
def init(
    folder: Path,
    model: str | None,
    data: str | None,
    columns: str,
    config: Path | None,
    gpus: int | None,
    objective: str | None,
) -> None:
    """Write a runnable sweep.yaml: the quickstart, one fitted to a model and its data, or one around your config."""
    from sweeper.api.init import write_fitted, write_quickstart

    if config:
        if model or data or columns:
            raise click.UsageError("--from takes the model and the data from its file. Leave the other options out.")
        from sweeper.api.init import write_converted

        written = write_converted(folder, config, gpus, objective, say)
    elif gpus or objective:
        raise click.UsageError("--gpus and --objective describe the config of --from FILE.")
    elif model and data:
        roles = {role.strip(): name for role, _, name in (part.partition("=") for part in columns.split(",") if part)}
        written = write_fitted(folder, model, data, roles, say)
    elif model or data or columns:
        raise click.UsageError("Give both --model and --data, or neither.")
    else:
        written = write_quickstart(folder)
    click.echo(f"Wrote {' and '.join(map(str, written))}. Next: sweeper run {shlex.quote(str(written[0]))}")
