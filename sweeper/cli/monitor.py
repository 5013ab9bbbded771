"""Commands that only read."""

from typing import TYPE_CHECKING

import click

import sweeper
from sweeper.cli import options
from sweeper.cli.printing.comparison import print_comparison
from sweeper.cli.printing.output import print_json
from sweeper.cli.printing.status import print_status, print_studies
from sweeper.cli.printing.trials import print_log, print_trials, print_trials_csv

if TYPE_CHECKING:
    from sweeper.api.study import Study


@click.command()
@options.storage
@options.as_json
def studies(storage: str | None, as_json: bool) -> None:
    """List the studies in the store."""
    from sweeper.api.study import studies as studies_in

    statuses = [study.status() for study in studies_in(storage)]
    if as_json:
        print_json(statuses)
    else:
        print_studies(statuses)


@click.command()
@click.argument("names", metavar="STUDY STUDY...", nargs=-1, shell_complete=options.complete_study)
@options.storage
@options.as_json
def compare(names: tuple[str, ...], storage: str | None, as_json: bool) -> None:
    """Set the studies' winners side by side, each against the first."""
    winners = sweeper.compare(*names, storage=storage)
    if as_json:
        print_json(winners)
    else:
        print_comparison(winners)


@click.command()
@options.study
@click.option("--port", default=8080, type=click.IntRange(1, 65535), show_default=True, help="On 127.0.0.1.")
def dashboard(study: "Study", port: int) -> None:
    """Open optuna-dashboard on the study's store, until Ctrl-C."""
    from sweeper.api.dashboard import serve

    serve(study, port, click.echo)


@click.command()
@options.study
@options.as_json
def status(study: "Study", as_json: bool) -> None:
    """Show how far a study is."""
    if as_json:
        print_json(study.status())
    else:
        print_status(study.status())


@click.command()
@options.study
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet.")
def trials(study: "Study", as_json: bool, as_csv: bool) -> None:
    """List a study's trials."""
    if as_csv and as_json:
        raise click.UsageError("Choose --csv or --json, not both.")
    if as_csv:
        print_trials_csv(study)
    elif as_json:
        print_json([trial.to_dict() for trial in study.trials()])
    else:
        print_trials(study)


@click.command()
@options.study
@click.argument("number", metavar="N", type=int)
@click.option("--rank", default=0, help="Whose log; rank 0 by default.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the trial stops running.")
@options.as_json
def logs(study: "Study", number: int, rank: int, follow: bool, as_json: bool) -> None:
    """Print trial N's log."""
    if as_json:
        path = study.log_path(number, rank)
        print_json({"number": number, "rank": rank, "path": str(path), "text": study.logs(number, rank)})
    else:
        print_log(study, number, rank, follow=follow)
