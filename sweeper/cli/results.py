"""Commands that give the answer."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import sweeper
from sweeper.cli import options
from sweeper.cli.printing.answers import print_samples
from sweeper.cli.printing.evaluation import print_evaluation
from sweeper.cli.printing.output import print_json, say
from sweeper.cli.printing.trials import print_trials

if TYPE_CHECKING:
    from sweeper.api.study import Study

_SHOWN_SAMPLES = 8


@click.command()
@options.study
@options.prefer
@click.option("--by", metavar="METRIC", help="Name the winner by another stored metric. It changes nothing.")
@options.as_json
def best(study: "Study", prefer: str | None, by: str | None, as_json: bool) -> None:
    """Show the winner, its gain over the untuned model, and how far to believe it."""
    from sweeper.cli.printing.best import print_best

    print_best(study, as_json, prefer, by)


@click.command()
@click.argument("name", metavar="STUDY", shell_complete=options.complete_study)
@click.option("--top", default=3, type=click.IntRange(min=1), show_default=True, help="How many trials are finalists.")
@click.option("--seeds", default=3, type=click.IntRange(min=2), show_default=True, help="New seeds for each.")
@options.common
def confirm(name: str, as_json: bool, **settings: Any) -> None:
    """Retrain the best trials on new seeds, choose one, and score it on data.test."""
    from sweeper.cli.printing.best import print_best

    with options.aside(as_json):
        study = sweeper.confirm(name, **settings)
    print_best(study, as_json)


@click.command()
@options.study
@click.argument("numbers", metavar="[N]...", type=int, nargs=-1)
@click.option("--worst", metavar="K", type=click.IntRange(min=1), help="Only the K that the first trial did worst on.")
@click.option("--all", "everything", is_flag=True, help=f"All of them, not the first {_SHOWN_SAMPLES}. So is --json.")
@options.as_json
def samples(study: "Study", numbers: tuple[int, ...], worst: int | None, everything: bool, as_json: bool) -> None:
    """Show the answers of trials N, or of the winner, beside the reference and the untuned model's."""
    rows = study.samples(*numbers, worst=worst)
    if as_json:
        print_json(rows)
    elif everything or worst:
        print_samples(rows, most=len(rows))
    else:
        print_samples(rows, most=_SHOWN_SAMPLES)


@click.command()
@click.argument("name", metavar="STUDY", shell_complete=options.complete_study)
@click.option("--all", "everything", is_flag=True, help="Also those that seem up to date, as when a judge has changed.")
@options.common
def score(name: str, as_json: bool, **settings: Any) -> None:
    """Compute the metrics that were added to the spec or changed, from the stored answers. Needs no GPU."""
    with options.aside(as_json):
        scored = sweeper.score(name, **settings)
    if as_json:
        print_json(scored)
        return
    if not any(counts["evaluations"] for counts in scored["metrics"].values()):
        say("Every score that stored answers can give is up to date.")
    print_trials(sweeper.open_study(name, settings["storage"], overrides=settings["overrides"]))


@click.command(name="eval")
@click.argument("names", metavar="TARGET...", nargs=-1, required=True, shell_complete=options.complete_study)
@click.option("--data", metavar="FILE", required=True, help="The rows: a file, a glob or a folder.")
@click.option("-o", "--output", metavar="FILE", help="Keep each answer and its scores there, as JSON Lines.")
@options.llama_cpp
@options.common
def evaluate(names: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Score models on a file, beside the untuned one. A TARGET is a study, STUDY:N, or an export's folder."""
    with options.aside(as_json):
        evaluation = sweeper.evaluate(*names, **settings)
    if as_json:
        print_json(evaluation)
    else:
        print_evaluation(evaluation)


@click.command()
@options.study
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="STUDY.html by default.")
def report(study: "Study", output: Path | None) -> None:
    """Write the study as one HTML page that works offline."""
    output = output or Path(f"{study.name.replace('/', '-')}.html")
    study.report(output)
    click.echo(f"Wrote {output}")
