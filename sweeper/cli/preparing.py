"""Commands for before a study runs."""

import json
import shlex
import sys
from pathlib import Path

import click

from sweeper.cli import options


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write a runnable sweep.yaml."""
    from sweeper.api.starting import write_quickstart

    written = write_quickstart(folder)
    click.echo(f"Wrote {' and '.join(map(str, written))}. Next: sweeper run {shlex.quote(str(written[0]))}")


@click.command()
@click.argument("spec")
@options.storage
@options.overrides
@options.as_json
def check(spec: str, storage: str | None, overrides: tuple[str, ...], as_json: bool) -> None:
    """Validate a spec, without network or GPU."""
    from sweeper.cli.printing import print_json, say
    from sweeper.spec import load_spec
    from sweeper.spec.space import describe, space_size
    from sweeper.store.database import choose_url

    loaded = load_spec(spec, overrides)
    choose_url(storage, loaded.storage, loaded.output_dir)
    if as_json:
        return print_json(loaded.model_dump(mode="json"))
    count = int(min(loaded.sweep.trials, space_size(loaded.search)))
    say(f"{spec} is valid: {count} trial{'s' * (count > 1)} to {loaded.sweep.direction} {loaded.sweep.metric}.")
    for name, dimension in loaded.search.items():
        say(f"  {name}: {describe(dimension)}")


@click.command()
@click.argument("spec")
@click.option("--dump", type=click.Choice(["train", "eval"]), help="Print {input_ids, labels} for each example.")
@click.option("--examples", default=2, type=click.IntRange(min=0), show_default=True, help="How many to show.")
@options.storage
@options.overrides
@options.as_json
def data(
    spec: str, dump: str | None, examples: int, storage: str | None, overrides: tuple[str, ...], as_json: bool
) -> None:
    """Show what would be trained on: counts, lengths, dropped rows, overlap and targets."""
    from sweeper.api.inspecting import prepare_data, shown_examples
    from sweeper.cli.printing import print_json, print_table, say
    from sweeper.data.prepare import SPLITS, warnings_of
    from sweeper.wording import printable

    prepared = prepare_data(spec, overrides)
    summary = prepared.summary()
    if dump:
        sys.stdout.writelines(
            json.dumps(row) + "\n" for row in prepared.split(dump).labelled(summary["encoder_decoder"])
        )
        return
    shown = list(shown_examples(prepared, examples))
    if as_json:
        return print_json(summary | {"examples": shown})
    say(f"Read {sum(summary['rows'].values()):,} rows as {summary['format']}.")
    facts = ["examples", "tokens", "target_tokens", "shortest", "median", "longest"]
    rows = [[name, *(f"{summary[name][fact]:,}" for fact in facts)] for name in SPLITS if name in summary]
    print_table(["", *facts], rows)
    for line in warnings_of(summary) + ([] if summary["overlap"] else ["No prompt is in both train and eval."]):
        say(line)
    for number, stretches in enumerate(shown):
        say(f"\nTraining example {number}; the loss falls on what is in ⟦ ⟧:")
        texts = ((printable(stretch["text"]), stretch["target"]) for stretch in stretches)
        click.echo("".join(click.style(f"⟦{text}⟧", fg="green") if target else text for text, target in texts))
