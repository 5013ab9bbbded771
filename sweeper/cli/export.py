"""The commands that ship a model."""

from collections.abc import Callable
from typing import Any

import click

import sweeper
from sweeper.cli import options
from sweeper.cli.printing.export import print_export
from sweeper.cli.printing.output import print_json

_EXPORT_OPTIONS = (
    click.argument("name", metavar="STUDY", shell_complete=options.complete_study),
    click.argument("folder", metavar="DIR", type=click.Path()),
    click.option("--trial", metavar="N", type=int, help="This trial, also if it is worse than the untuned model."),
    options.prefer,
    click.option("--merge", is_flag=True, help="Merge the adapter into its base model, unquantised."),
    click.option(
        "--format",
        type=click.Choice(["safetensors", "gguf"], case_sensitive=False),
        default="safetensors",
        help="gguf is one file for llama.cpp and Ollama, which is checked in llama-server.",
    ),
    click.option("--quantize", metavar="TYPE", help="The GGUF file's type, such as q4_k_m or f16. By default, q8_0."),
    options.llama_cpp,
    click.option("--push-to-hub", metavar="REPO", help="Also upload it, to a private repository."),
    click.option("--public", is_flag=True, help="Upload to a public repository, or create one."),
)


def _export_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_EXPORT_OPTIONS):
        command = option(command)
    return command


@click.command()
@_export_options
@options.common
def export(name: str, folder: str, as_json: bool, **settings: Any) -> None:
    """Write the winner's weights, tokenizer, model card and spec into DIR."""
    exported = sweeper.export(name, folder, **settings)
    if as_json:
        print_json(exported)
    else:
        print_export(exported)


@click.command()
@_export_options
@click.option("--submit", is_flag=True, help="Run it as a Slurm job, which requeues itself until it is done.")
@options.common
def final(name: str, folder: str, as_json: bool, **settings: Any) -> None:
    """Train the winner's recipe once on every row but the test set's, and export it into DIR."""
    with options.aside(as_json):
        exported = sweeper.final(name, folder, **settings)
    if as_json:
        print_json(exported)
    elif settings["submit"]:
        click.echo(exported["job"])
    else:
        print_export(exported)
