"""Commands for before a study runs."""

import itertools
import json
import sys
from typing import Any

import click
from click.shell_completion import get_completion_class

import sweeper
from sweeper.cli import options
from sweeper.cli.printing import print_json, print_plan, print_table, say
from sweeper.wording import printable

MOST_LABELS = 100


@click.command()
@options.spec
@options.common
def check(spec: str, storage: str | None, overrides: tuple[str, ...], as_json: bool) -> None:
    """Validate a spec, without network or GPU."""
    from sweeper.api.check import check, summary

    loaded = check(spec, overrides, storage)
    print_json(loaded.model_dump(mode="json")) if as_json else say(f"{spec} is valid: {summary(loaded)}")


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
    from sweeper.api.data import prepare_variants, shown_examples

    def aside(line: str) -> None:
        click.echo(printable(line), err=bool(dump or as_json))

    found = list(prepare_variants(spec, overrides, storage, aside).items())
    if not (chosen := found if variant is None else found[variant : variant + 1]):
        raise click.BadParameter(f"the variants are 0 to {len(found) - 1}.", param_hint="--variant")
    prepared = chosen[0][1]
    summary = prepared.read_summary()
    if dump:
        if dump not in summary.splits:
            raise click.BadParameter("this study has no test set. Set data.test.", param_hint="--dump")
        for line in summary.warnings():
            aside(line)
        sys.stdout.writelines(json.dumps(row) + "\n" for row in prepared.split(dump).labelled(summary.encoder_decoder))
        return
    shown = {label: own.summary_json() | {"examples": list(shown_examples(own, examples))} for label, own in chosen}
    if as_json:
        variants = [details | {"variant": label} for label, details in shown.items() if label]
        return print_json(shown[chosen[0][0]] | ({"variants": variants} if variants else {}))
    for label, details in shown.items():
        if label:  # a plain study's one variant has no values to be named by
            say(f"\n== {label}")
        _print_data(details)


def _print_data(summary: dict[str, Any]) -> None:
    from sweeper.data.summary import Summary
    from sweeper.spec.settings import SPLITS

    say(f"Read {sum(summary['rows'].values()):,} rows as {summary['format']}.")
    facts = ["examples", "tokens", "target_tokens", "shortest", "median", "longest"]
    rows = [[name, *(f"{summary[name][fact]:,}" for fact in facts)] for name in SPLITS if name in summary]
    print_table(["", *facts], rows)
    if classes := summary["train"].get("classes"):
        splits = [name for name in SPLITS if name in summary]
        order = sorted(classes, key=lambda label: -classes[label])
        say(
            f"\n{len(order):,} labels"
            + (f"; the {MOST_LABELS} commonest and rarest:" if len(order) > MOST_LABELS else ":")
        )
        order = order if len(order) <= MOST_LABELS else order[: MOST_LABELS // 2] + order[-MOST_LABELS // 2 :]
        print_table(
            ["label", *splits], ([label, *(summary[name]["classes"][label] for name in splits)] for label in order)
        )
    for line in Summary.from_json(summary).warnings() + (
        [] if summary["overlap"] else ["No prompt is in both train and eval."]
    ):
        say(line)
    for number, stretches in enumerate(summary["examples"]):
        say(f"\nTraining example {number}; the loss falls on what is in ⟦ ⟧:")
        for side, own in itertools.groupby(stretches, lambda stretch: stretch.get("side")):
            texts = ((printable(stretch["text"]), stretch["target"]) for stretch in own)
            marked = "".join(click.style(f"⟦{text}⟧", fg="green") if target else text for text, target in texts)
            click.echo(f"{side}:\n{marked}" if side else marked)


@click.command()
@options.spec
@click.option("--gpus", type=click.IntRange(1, 100_000), help="Plan for this many GPUs, not for this machine.")
@click.option("--gpu-memory", metavar="SIZE", help="Of each of them, such as 80GiB.")
@click.option("--longest", type=click.IntRange(min=1), help="Tokens in the longest example; the data is then not read.")
@options.common
def plan(spec: str, storage: str | None, as_json: bool, **settings: Any) -> None:
    """Estimate the memory on each device, and which strategies fit."""
    (print_json if as_json else print_plan)(sweeper.plan(spec, **settings))


@click.command()
@click.argument("spec", type=click.Path(), required=False)
@options.common
def doctor(spec: str | None, storage: str | None, overrides: tuple[str, ...], as_json: bool) -> None:
    """Check the devices, versions, Hub, W&B, store and disk."""
    from sweeper.api.doctor import doctor as examine

    findings = examine(spec, overrides, storage)
    print_json(findings) if as_json else print_table(list(findings[0]), (list(row.values()) for row in findings))
    sys.exit(int(any(finding["state"] == "problem" for finding in findings)))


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
    kind = get_completion_class(shell)
    assert kind is not None
    click.echo(kind(context.find_root().command, {}, "sweeper", "_SWEEPER_COMPLETE").source())
