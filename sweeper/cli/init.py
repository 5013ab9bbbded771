"""The command that writes a first spec."""

import shlex
from pathlib import Path

import click

from sweeper.cli.printing.output import say


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--model", help="A Hub id or a folder.")
@click.option("--data", type=click.Path(), help="A file, a glob, a folder or a Hub id. It replaces that of --from.")
@click.option("--columns", metavar="ROLE=COLUMN,...", default="", help="Such as prompt=mr,completion=ref.")
@click.option(
    "--from",
    "config",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="An Axolotl, LLaMA-Factory, TRL or alignment handbook config, to be the first trial; or a W&B sweep file.",
)
@click.option("--gpus", type=click.IntRange(1, 100_000), help="How many that config ran on. Default: those here, or 1.")
@click.option(
    "--objective",
    type=click.Choice(["sft", "dpo", "orpo", "reward", "grpo", "classification", "multilabel", "regression"]),
    help="What to train for, or the trainer that a TRL config is for. Alone, grpo writes its tutorial.",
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
    from sweeper.api.init import write_quickstart

    describes_data = bool(model or data or columns)
    if config:
        if model:
            raise click.UsageError("--from takes the model from its file. Leave --model out.")
        if columns and not data:
            raise click.UsageError("Beside --from, --columns describes the rows of --data. Give both, or neither.")
        from sweeper.api.init.converted import write_converted

        written = write_converted(folder, config, gpus, objective, say, data=data, columns=_parse_columns(columns))
    elif gpus:
        raise click.UsageError("--gpus describes the config of --from FILE.")
    elif describes_data:
        written = _write_fitted(folder, model, data, columns, objective)
    else:
        written = write_quickstart(folder, objective)
    _print_written(written)


def _write_fitted(folder: Path, model: str | None, data: str | None, columns: str, objective: str | None) -> list[Path]:
    from sweeper.api.init.fitted import write_fitted

    if not (model and data):
        raise click.UsageError("Give both --model and --data, or neither.")
    return write_fitted(folder, model, data, _parse_columns(columns), objective, say)


def _parse_columns(text: str) -> dict[str, str]:
    """Returns the column for each role in a text such as `prompt=mr,completion=ref`."""
    columns = {}
    for assignment in text.split(","):
        if assignment:
            role, _, column = assignment.partition("=")
            columns[role.strip()] = column
    return columns


def _print_written(paths: list[Path]) -> None:
    names = [str(path) for path in paths]
    listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    click.echo(f"Wrote {listed}. Next: sweeper run {shlex.quote(names[0])}")
