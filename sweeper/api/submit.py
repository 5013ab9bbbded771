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
    """Returns the job's id. With SQLite, a study that already has a job keeps it."""
    spec, workdir, database = _load(source, overrides, storage)
    sbatch.require()
    if database.file and (live := sbatch.live_job(StudyFolder(spec.folder))):
        _say(f"{spec.study} already has job {live['id']} ({live['state']}), so nothing was submitted or changed.")
        return str(live["id"])
    spec = open_for_run(spec, workdir, database, trials, _say, purpose="submit", budget=budget)[1].spec
    folder, url = StudyFolder(spec.folder).jobs, database.url.render_as_string(hide_password=False)
    job = sbatch.submit(folder, _script(spec, database, {}), {STORAGE_VARIABLE: url})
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
    spec, _, database = _load(source, overrides, storage)
    return _script(spec, database, {"--trials": trials, "--budget": checked_budget(budget)})


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _load(source: SpecSource, overrides: Sequence[str], storage: str | None) -> tuple[Spec, Path, Database]:
    spec, workdir = load_with_folder(source, overrides)
    sbatch.check(spec)
    return spec, workdir, Database(choose_url(storage, spec.storage, spec.output_dir))


def _script(spec: Spec, database: Database, totals: dict[str, float | str | None]) -> str:
    driver = [sys.executable, "-m", "sweeper", "resume", spec.study]
    driver += [word for flag, total in totals.items() if total for word in (flag, value_text(total))]
    lines = ["export HF_HUB_OFFLINE=1  # sweeper submit has fetched everything"] * spec.kind.knows_training
    if (mode := os.environ.get("WANDB_MODE")) in ("offline", "dryrun", "disabled"):
        lines.append(f"export WANDB_MODE={mode}")  # a job may be given none of this shell's variables
    url = database.url.render_as_string(hide_password=False)
    if database.url.password or redact(url) != url:
        lines.append(f"# The storage URL has a password, so it comes in ${STORAGE_VARIABLE}.")
    else:
        driver += ["--storage", str(database.file or url)]
    return sbatch.script(spec, database.file, lines, driver)
