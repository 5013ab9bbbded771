"""`submit`: prepares a study on the login node, and hands it to Slurm."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from sweeper.errors import redact
from sweeper.launchers.slurm import sbatch
from sweeper.protocol.folders import StudyFolder
from sweeper.session.studies import open_for_run
from sweeper.spec.budget import checked_budget
from sweeper.spec.loading import SpecSource, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.store.database import STORAGE_VARIABLE, Database, choose_url
from sweeper.wording import printable, value_text


def submit(
    source: SpecSource,
    *,
    overrides: Sequence[str] = (),
    storage: str | None = None,
    trials: int | None = None,
    budget: float | str | None = None,
) -> str:
    """Submits the study, and returns the job's id. With SQLite, a study that already has a job keeps it."""
    spec, workdir, database = _load(source, overrides, storage)
    sbatch.require()
    if database.file and (live := sbatch.live_job(StudyFolder(spec.folder))):
        _say(f"{spec.study} already has job {live['id']} ({live['state']}), so nothing was submitted or changed.")
        return str(live["id"])
    _, setup = open_for_run(spec, workdir, database, trials=trials, say=_say, purpose="submit", budget=budget)
    return submit_command(setup.spec, database, ["resume", spec.study])


def submit_command(spec: Spec, database: Database, arguments: list[str]) -> str:
    """Submits a job that runs sweeper with these arguments, on the spec's allocation, and returns its id."""
    sbatch.require()
    sbatch.check(spec)
    folder = StudyFolder(spec.folder).jobs
    script = _script(spec, database, arguments)
    url = database.url.render_as_string(hide_password=False)
    job = sbatch.submit(folder, script, {STORAGE_VARIABLE: url})
    _say(f"Submitted job {job}. Its output goes to {folder / f'{job}.log'}")
    return job


def batch_script(
    source: SpecSource,
    *,
    overrides: Sequence[str] = (),
    storage: str | None = None,
    trials: int | None = None,
    budget: float | str | None = None,
) -> str:
    """Returns a batch script for the study, and changes nothing. The totals go on the driver's command line."""
    spec, _, database = _load(source, overrides, storage)
    driver_options = []
    if trials:
        driver_options += ["--trials", value_text(trials)]
    if budget is not None:
        driver_options += ["--budget", value_text(checked_budget(budget))]
    return _script(spec, database, ["resume", spec.study, *driver_options])


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _load(source: SpecSource, overrides: Sequence[str], storage: str | None) -> tuple[Spec, Path, Database]:
    spec, workdir = load_with_folder(source, overrides)
    sbatch.check(spec)
    return spec, workdir, Database(choose_url(storage, spec.storage, spec.output_dir))


def _script(spec: Spec, database: Database, arguments: list[str]) -> str:
    driver = [sys.executable, "-m", "sweeper", *arguments]
    lines = []
    if spec.kind.knows_training:
        lines.append("export HF_HUB_OFFLINE=1  # sweeper submit has fetched everything")
    wandb_mode = os.environ.get("WANDB_MODE")
    if wandb_mode in ("offline", "dryrun", "disabled"):
        lines.append(f"export WANDB_MODE={wandb_mode}")  # A job may be given none of this shell's variables.
    url = database.url.render_as_string(hide_password=False)
    if database.url.password or redact(url) != url:
        lines.append(f"# The storage URL has a password, so it comes in ${STORAGE_VARIABLE}.")
    else:
        driver += ["--storage", str(database.file or url)]
    return sbatch.script(spec, database.file, lines, driver)
