"""Writes a study's batch script, and submits it."""

import hashlib
import os
import re
import shlex
import shutil
from pathlib import Path

from sweeper.errors import InputError
from sweeper.launchers.slurm import allocation, job_options, jobs
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.settings import Slurm, Spec

_WARNING_SECONDS = 300  # before the time limit
_LIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED")
_BODY = """\
driver=$!
warned=no
terminated=no

# Slurm signals this script before the time limit, and the driver then has its trials checkpoint.
trap 'warned=yes; kill -USR1 $driver' USR1
trap 'terminated=yes; kill -TERM $driver' TERM
while kill -0 $driver 2>/dev/null; do wait $driver; done
wait $driver
status=$?

# scancel signals the trials too, and the driver may take that for pre-emption. A cancelled job must stay so.
if [ $terminated = yes ] && [ $warned = no ]; then exit $status; fi

if [ $status -eq 138 ]; then  # paused by SIGUSR1, with work left
  job=$SLURM_JOB_ID
  # One task of an array has the array's own id, which would requeue them all.
  if [ "$job" = "${SLURM_ARRAY_JOB_ID:-}" ]; then job+=_$SLURM_ARRAY_TASK_ID; fi
  exec scontrol requeue "$job"
fi
exit $status
"""


def require() -> None:
    """Raises unless a recent enough sbatch is at hand."""
    if not shutil.which("sbatch"):
        raise InputError("sbatch is not on the PATH. Submit from a login node, or see the script with --dry-run.")
    allocation.require_version("sbatch")


def live_job(folder: StudyFolder) -> jobs.QueuedJob | None:
    """Returns the study's first job that runs or waits to."""
    for job in jobs.jobs_of(folder):
        if job["state"] in _LIVE:
            return job
    return None


def submit(folder: Path, text: str, variables: dict[str, str]) -> str:
    """Submits a batch script, leaves a marker of the job in `folder`, and returns the job's id."""
    folder.mkdir(exist_ok=True)
    file = folder / "job.sbatch"
    file.write_text(text, encoding="utf-8")
    output = allocation.command("sbatch", "--parsable", str(file), variables=os.environ | variables)
    job_id = output.strip().partition(";")[0]  # The cluster's name may follow.
    (folder / f"{job_id}.job").write_text(str(folder), encoding="utf-8")
    return job_id


def check(spec: Spec) -> None:
    """Raises if the job would have too few GPUs for one trial, or could not write its output."""
    slurm = spec.resources.slurm or Slurm()
    needed = spec.resources.devices_per_trial
    gpus = job_options.total_gpus(slurm)
    if gpus and needed != "all" and needed > gpus and not spec.resources.wants_cpu:
        setting = "nodes or gpus_per_node"
        if options := list(job_options.users_gpu_options(slurm)):
            setting = f"{options[0]} in sbatch_args"
        raise InputError(f"A trial needs {needed} GPUs, but resources.slurm asks for {gpus}. Raise {setting}.")
    if re.search(r'[\x00-\x1f"\\]', str(spec.folder)):
        raise InputError(f"Slurm cannot write its output into {spec.folder}. Choose a plainer output_dir.")


def script(spec: Spec, sqlite_file: Path | None, lines: list[str], driver: list[str]) -> str:
    """Returns the batch script. It runs these `lines` of shell, and then the command `driver`."""
    slurm = spec.resources.slurm or Slurm()
    directives = [f"#SBATCH {_quoted(option)}" for option in _options(spec, slurm, sqlite_file)]
    return "\n".join(["#!/bin/bash", *directives, "", *slurm.setup, *lines, "", f"{shlex.join(driver)} &", _BODY])


def _options(spec: Spec, slurm: Slurm, sqlite_file: Path | None) -> list[str]:
    options = job_options.before_users(slurm)
    if slurm.partition:
        options.append(f"--partition={slurm.partition}")
    if slurm.account:
        options.append(f"--account={slurm.account}")
    if sqlite_file:  # jobs on one SQLite file share a name, and so take turns
        digest = hashlib.sha256(str(sqlite_file).encode()).hexdigest()[:8]
        options += [f"--job-name=sweeper-{digest}", "--dependency=singleton"]
    else:
        options.append(f"--job-name=sweeper-{spec.study}")
    log_folder = str(StudyFolder(spec.folder).jobs).replace("%", "%%")
    options += [f"--output={log_folder}/%j.log", "--open-mode=append", "--requeue"]
    options.append(f"--signal=B:USR1@{_warning_seconds(slurm.time)}")
    options += slurm.sbatch_args
    options += job_options.after_users(slurm, takes_turns=sqlite_file is not None)
    return options


def _quoted(option: str) -> str:
    """Quotes a value that needs it. sbatch splits these lines at spaces and ends them at #. No shell reads them."""
    name, separator, value = re.split(r"([= ]|$)", option, maxsplit=1)
    if re.fullmatch(r"[\w@%+=:,./-]*", value):
        return option
    return f'{name}{separator}"{value}"'


def _warning_seconds(time_limit: str) -> int:
    """Returns how long before its time limit the job is warned, which for a short job is a quarter of its time."""
    minutes = _whole_minutes(time_limit)
    if minutes == 0:
        return _WARNING_SECONDS
    return min(_WARNING_SECONDS, minutes * 60 // 4)


def _whole_minutes(time_limit: str) -> int:
    """Reads Slurm's `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`."""
    days, _, clock = time_limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    if not days and len(parts) < 3:
        return parts[0]
    hours = 24 * int(days or 0) + parts[0]
    minutes = parts[1] if len(parts) > 1 else 0
    return 60 * hours + minutes
