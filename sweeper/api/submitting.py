"""`submit`: prepares a study on the login node, and hands it to Slurm."""

import hashlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from sweeper.api import cluster
from sweeper.api.opening import open_for_run
from sweeper.errors import InputError, redact
from sweeper.launchers import slurm
from sweeper.protocol import StudyFolder
from sweeper.spec.loading import SpecSource, load_with_folder
from sweeper.spec.settings import Slurm, Spec
from sweeper.store.database import STORAGE_VARIABLE, Database, choose_url
from sweeper.wording import printable

_CORES_PER_GPU = 4
_LIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED")
_BODY = """\
{driver} &
driver=$!

# Slurm signals this script before the time limit, and the driver then has its trials checkpoint.
trap 'kill -USR1 $driver' USR1
trap 'kill -TERM $driver' TERM
while kill -0 $driver 2>/dev/null; do wait $driver; done
wait $driver
status=$?

if [ $status -eq 138 ]; then  # paused by SIGUSR1, with work left
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


def submit(
    source: SpecSource, *, overrides: Sequence[str] = (), storage: str | None = None, trials: int | None = None
) -> str:
    """Returns the job's id. With SQLite, a study that already has a job keeps it."""
    spec, workdir, database = _load(source, overrides, storage)
    if not shutil.which("sbatch"):
        raise InputError("sbatch is not on the PATH. Submit from a login node, or see the script with --dry-run.")
    live = [job for job in cluster.jobs_of(StudyFolder(spec.folder)) if job["state"] in _LIVE]
    if live and database.file:
        _say(f"{spec.study} already has job {live[0]['id']} ({live[0]['state']}), so nothing was submitted or changed.")
        return str(live[0]["id"])
    spec = open_for_run(spec, workdir, database, trials, _say, purpose="submit")[1].spec
    folder = StudyFolder(spec.folder).slurm
    folder.mkdir(exist_ok=True)
    (folder / "job.sbatch").write_text(_script(spec, database, None), encoding="utf-8")
    variables = os.environ | {STORAGE_VARIABLE: database.url.render_as_string(hide_password=False)}
    job = slurm.command("sbatch", "--parsable", str(folder / "job.sbatch"), variables=variables).strip().split(";")[0]
    (folder / f"{job}.job").touch()
    _say(f"Submitted job {job}. Its output goes to {folder / f'{job}.log'}")
    return job


def batch_script(
    source: SpecSource, *, overrides: Sequence[str] = (), storage: str | None = None, trials: int | None = None
) -> str:
    spec, _, database = _load(source, overrides, storage)
    return _script(spec, database, trials)


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _load(source: SpecSource, overrides: Sequence[str], storage: str | None) -> tuple[Spec, Path, Database]:
    spec, workdir = load_with_folder(source, overrides)
    asked, size = spec.resources.slurm or Slurm(), spec.resources.devices_per_trial
    gpus = asked.nodes * asked.gpus_per_node
    if size != "all" and size > gpus > 0 and not str(spec.resources.devices).startswith("cpu"):
        raise InputError(
            f"A trial needs {size} GPUs, but resources.slurm asks for {gpus}. Raise nodes or gpus_per_node."
        )
    if re.search(r'[\x00-\x1f"\\]', str(spec.folder)):
        raise InputError(f"Slurm cannot write its output into {spec.folder}. Choose a plainer output_dir.")
    return spec, workdir, Database(choose_url(storage, spec.storage, spec.output_dir))


def _script(spec: Spec, database: Database, trials: int | None) -> str:
    asked = spec.resources.slurm or Slurm()
    options = [f"--nodes={asked.nodes}", "--ntasks-per-node=1", f"--time={asked.time}"]
    if asked.gpus_per_node:
        options += [f"--gres=gpu:{asked.gpus_per_node}", f"--cpus-per-task={_CORES_PER_GPU * asked.gpus_per_node}"]
    options += [f"--{name}={value}" for name in ("partition", "account") if (value := getattr(asked, name))]
    if database.file:  # jobs on one SQLite file share a name, and so take turns
        name = hashlib.sha256(str(database.file).encode()).hexdigest()[:8]
        options += [f"--job-name=sweeper-{name}", "--dependency=singleton"]
    else:
        options.append(f"--job-name=sweeper-{spec.study}")
    output = str(StudyFolder(spec.folder).slurm).replace("%", "%%")
    options += [f"--output={output}/%j.log", "--open-mode=append", "--requeue"]
    options += [f"--signal=B:USR1@{min(300, _minutes(asked.time) * 15) or 300}", *asked.sbatch_args]
    driver = [sys.executable, "-m", "sweeper", "resume", spec.study, *(["--trials", str(trials)] if trials else [])]
    lines = ["#!/bin/bash", *(f"#SBATCH {_quoted(option)}" for option in options), "", *asked.setup]
    if spec.model is not None:
        lines.append("export HF_HUB_OFFLINE=1  # sweeper submit has fetched everything")
    url = database.url.render_as_string(hide_password=False)
    if database.url.password or redact(url) != url:
        lines.append(f"# The storage URL has a password, so it comes in ${STORAGE_VARIABLE}.")
    else:
        driver += ["--storage", str(database.file or url)]
    return "\n".join([*lines, "", _BODY.format(driver=shlex.join(driver))])


def _quoted(option: str) -> str:
    """sbatch splits these lines at spaces and ends them at #. No shell reads them."""
    name, separator, value = re.split(r"([= ]|$)", option, maxsplit=1)
    return option if re.fullmatch(r"[\w@%+=:,./-]*", value) else f'{name}{separator}"{value}"'


def _minutes(limit: str) -> int:
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    if not days and len(parts) < 3:  # minutes, or minutes and seconds
        return parts[0]
    return int(days or 0) * 1440 + parts[0] * 60 + sum(parts[1:2])
