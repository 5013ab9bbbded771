"""Commands for before a study runs."""

import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import get_completion_class

import sweeper
from sweeper.cli import options
from sweeper.cli.printing.estimates import print_plan
from sweeper.cli.printing.output import print_json, print_table, say, say_aside

if TYPE_CHECKING:
    from sweeper.api.data import PreparedVariants


@click.command()
@options.spec
@options.common
def check(spec: str, storage: str | None, overrides: tuple[str, ...], as_json: bool) -> None:
    """Validate a spec, without network or GPU."""
    from sweeper.api.check import check, summary

    loaded = check(spec, overrides, storage)
    if as_json:
        print_json(loaded.model_dump(mode="json"))
    else:
        say(f"{spec} is valid: {summary(loaded)}")


@click.command()
@options.spec
@click.option(
    "--dump", type=click.Choice(["train", "eval", "test"]), help="Print {input_ids, labels} for each example."
)
@click.option("--examples", default=2, type=click.IntRange(min=0), show_default=True, help="How many to show.")
@click.option(
    "--variant", metavar="N", type=click.IntRange(min=0), help="Only this one, from 0. For --dump, the first."
)
@options.common
def data(
    spec: str,
    dump: str | None,
    examples: int,
    variant: int | None,
    storage: str | None,
    overrides: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show what would be trained on: counts, lengths, dropped rows, overlap and targets."""
    from sweeper.api.data import describe_data, prepare_variants
    from sweeper.cli.printing.data import dump_examples, print_data

    variants = prepare_variants(spec, overrides, storage, say=say_aside if dump or as_json else say)
    if variant is not None:
        variants = _only_variant(variants, variant)
    if dump:
        dump_examples(variants.first, dump)
    elif as_json:
        print_json(describe_data(variants, examples))
    else:
        print_data(variants, examples)


def _only_variant(variants: "PreparedVariants", index: int) -> "PreparedVariants":
    labels = list(variants.by_label)
    if index >= len(labels):
        raise click.BadParameter(f"the variants are 0 to {len(labels) - 1}.", param_hint="--variant")
    label = labels[index]
    return dataclasses.replace(variants, by_label={label: variants.by_label[label]})


@click.command()
@options.spec
@click.option("--gpus", type=click.IntRange(1, 100_000), help="Plan for this many GPUs, not for this machine.")
@click.option("--gpu-memory", metavar="SIZE", help="Of each of them, such as 80GiB.")
@click.option("--longest", type=click.IntRange(min=1), help="Tokens in the longest example; the data is then not read.")
@options.common
def plan(spec: str, storage: str | None, as_json: bool, **settings: Any) -> None:
    """Estimate the memory on each device, and which strategies fit."""
    planned = sweeper.plan(spec, **settings)
    if as_json:
        print_json(planned)
    else:
        print_plan(planned)


@click.command()
@click.argument("spec", type=click.Path(), required=False)
@options.common
def doctor(spec: str | None, storage: str | None, overrides: tuple[str, ...], as_json: bool) -> None:
    """Check the devices, versions, Hub, W&B, store and disk."""
    from sweeper.api.doctor import doctor as examine

    findings = examine(spec, overrides, storage)
    if as_json:
        print_json(findings)
    else:
        print_table(list(findings[0]), [list(finding.values()) for finding in findings])
    if any(finding["state"] == "problem" for finding in findings):
        sys.exit(1)


@click.command()
def schema() -> None:
    """Print the spec's JSON Schema, for editors."""
    from sweeper.spec.reference import json_schema

    click.echo(json.dumps(json_schema(), indent=1))


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the shell's completion script. For bash: eval "$(sweeper completion bash)"."""
    completion_class = get_completion_class(shell)
    assert completion_class is not None
    completer = completion_class(context.find_root().command, {}, "sweeper", "_SWEEPER_COMPLETE")
    click.echo(completer.source())
