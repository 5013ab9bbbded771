"""Commands that only read."""

import sys
import time
from typing import TYPE_CHECKING

import click

import sweeper
from sweeper.cli import options
from sweeper.cli.printing import print_comparison, print_json, print_status, print_table, print_trials
from sweeper.wording import names_text, score_text

if TYPE_CHECKING:
    from sweeper.api.study import Study


@click.command()
@options.storage
@options.as_json
def studies(storage: str | None, as_json: bool) -> None:
    """List the studies in the store."""
    from sweeper.api import study

    found = [each.status() for each in study.studies(storage)]
    if as_json:
        return print_json(found)
    if not found:
        return click.echo("No studies here. Start one with sweeper run, or pass --storage.")
    rows = []
    for each in found:
        best = score_text((each["best"] or {}).get("value"))
        start = each["study"], each["state"], f"{each['done']}/{each['trials']}", each["metric"], best
        rows.append([*start, *(names_text(each[name]) for name in ("models", "data"))])
    print_table(["study", "state", "trials", "metric", "best", "model", "data"], rows)


@click.command()
@click.argument("names", metavar="STUDY STUDY...", nargs=-1, shell_complete=options.complete_study)
@options.storage
@options.as_json
def compare(names: tuple[str, ...], storage: str | None, as_json: bool) -> None:
    """Set the studies' winners side by side, each against the first."""
    (print_json if as_json else print_comparison)(sweeper.compare(*names, storage=storage))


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
    (print_json if as_json else print_status)(study.status())


@click.command()
@options.study
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet.")
def trials(study: "Study", as_json: bool, as_csv: bool) -> None:
    """List a study's trials."""
    if as_csv and as_json:
        raise click.UsageError("Choose --csv or --json, not both.")
    if as_csv:
        from sweeper.results.spreadsheet import trials_csv

        # Without the byte-order mark, Excel does not read it as UTF-8.
        return click.echo(trials_csv(study.trials()).encode("utf-8-sig", "replace"), nl=False)
    if as_json:
        return print_json([trial.to_dict() for trial in study.trials()])
    print_trials(study)


@click.command()
@options.study
@click.argument("number", metavar="N", type=int)
@click.option("--rank", default=0, help="Whose log; rank 0 by default.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the trial stops running.")
@options.as_json
def logs(study: "Study", number: int, rank: int, follow: bool, as_json: bool) -> None:
    """Print trial N's log."""
    path, shown = study.log_path(number, rank), 0
    if as_json:
        return print_json({"number": number, "rank": rank, "path": str(path), "text": study.logs(number, rank)})
    while True:
        goes_on = follow and study.trials()[number].state in ("waiting", "running")
        if follow:
            time.sleep(0.5)  # the driver adds how it ended just after storing that
        if path.exists():
            with path.open("rb") as log:
                log.seek(shown)
                shown += sys.stdout.buffer.write(log.read())
            sys.stdout.flush()
        if not goes_on:
            return
