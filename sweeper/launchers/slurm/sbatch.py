"""Writes a study's batch script, and submits it."""

import hashlib
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.launchers.slurm import allocation, jobs
from sweeper.protocol.folders import StudyFolder
from sweeper.spec.settings import Slurm, Spec

_CORES_PER_GPU = 4
_LIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED")
_SHORT = {"-G": "--gpus", "-N": "--nodes", "-a": "--array", "-c": "--cpus-per-task", "-n": "--ntasks"}
_ABBREVIABLE = (
    "--array", "--cpus-per-gpu", "--cpus-per-task", "--exclusive", "--gpus-per-node", "--gpus-per-socket",
    "--gpus-per-task", "--ntasks-per-gpu", "--ntasks-per-node", "--tres-per-task",
)  # fmt: skip
_BODY = """\
driver=$!

# Slurm signals this script before the time limit, and the driver then has its trials checkpoint.
trap 'kill -USR1 $driver' USR1
trap 'kill -TERM $driver' TERM
while kill -0 $driver 2>/dev/null; do wait $driver; done
wait $driver
status=$?

if [ $status -eq 138 ]; then  # paused by SIGUSR1, with work left
  job=$SLURM_JOB_ID
  # One task of an array has the array's own id, which would requeue them all.
  if [ "$job" = "${SLURM_ARRAY_JOB_ID:-}" ]; then job+=_$SLURM_ARRAY_TASK_ID; fi
  exec scontrol requeue "$job"
fi
exit $status
"""


def require() -> None:
    if not shutil.which("sbatch"):
        raise InputError("sbatch is not on the PATH. Submit from a login node, or see the script with --dry-run.")
    allocation.require_version("sbatch")


def live_job(folder: StudyFolder) -> dict[str, Any] | None:
    return next((job for job in jobs.jobs_of(folder) if job["state"] in _LIVE), None)


def submit(folder: Path, text: str, variables: dict[str, str]) -> str:
    folder.mkdir(exist_ok=True)
    (folder / "job.sbatch").write_text(text, encoding="utf-8")
    said = allocation.command("sbatch", "--parsable", str(folder / "job.sbatch"), variables=os.environ | variables)
    job = said.strip().split(";")[0]
    (folder / f"{job}.job").write_text(str(folder), encoding="utf-8")
    return job


def check(spec: Spec) -> None:
    asked, size = spec.resources.slurm or Slurm(), spec.resources.devices_per_trial
    gpus, named = _gpus_in_all(asked), _gpu_options(asked)
    if size != "all" and size > gpus > 0 and not spec.resources.wants_cpu:
        mend = f"{next(iter(named))} in sbatch_args" if named else "nodes or gpus_per_node"
        raise InputError(f"A trial needs {size} GPUs, but resources.slurm asks for {gpus}. Raise {mend}.")
    if re.search(r'[\x00-\x1f"\\]', str(spec.folder)):
        raise InputError(f"Slurm cannot write its output into {spec.folder}. Choose a plainer output_dir.")


def _given(asked: Slurm) -> dict[str, str]:
    """The options in sbatch_args by their long names, each with its last value."""
    given = {}
    for option in asked.sbatch_args:
        name, value = re.findall(r"(--[^= ]*|-.)[= ]*(.*)", option)[0]
        longer = [known for known in _ABBREVIABLE if known.startswith(name)]
        given[longer[0] if len(longer) == 1 else _SHORT.get(name, name)] = value.strip("\"' ")
    return given


def _gpu_options(asked: Slurm) -> dict[str, str]:
    """Those of sbatch_args that say how many GPUs the job gets."""
    return {
        name: value
        for name, value in _given(asked).items()
        if name.startswith("--gpus")
        or (name in ("--gres", "--tres-per-task") and re.search(r"(^|,)(gres[:/])?(gpu|shard|mps|none)\b", value))
    }


def _gpus_in_all(asked: Slurm) -> int:
    """0 also where only Slurm can tell."""
    given, named = _given(asked), _gpu_options(asked)
    if given.keys() & {"--exclusive", "--nodes"} or len(named) > 1:
        return 0
    if not named:
        return asked.nodes * asked.gpus_per_node
    [(name, value)] = named.items()
    count = sum(allocation.gpus_in(value if name == "--gres" else "gpu:" + value.replace(",", ",gpu:")))
    return count * {"--gpus": 1, "--gres": asked.nodes, "--gpus-per-node": asked.nodes}.get(name, 0)


def _resources(asked: Slurm) -> list[str]:
    """A later option replaces only one of the same name, so any that would clash with the user's is left out."""
    given, named = _given(asked), _gpu_options(asked)
    tasks = given.keys() & {"--ntasks", "--ntasks-per-gpu"}
    options = [f"--nodes={asked.nodes}", *([] if tasks else ["--ntasks-per-node=1"]), f"--time={asked.time}"]
    if not asked.gpus_per_node:
        return options
    if not named:
        options.append(f"--gres=gpu:{asked.gpus_per_node}")
    if given.keys() & {"--cpus-per-task", "--cpus-per-gpu"} or re.search(r"\bcpu\b", given.get("--tres-per-task", "")):
        return options
    if named.keys() - {"--gres"} or "--ntasks-per-gpu" in given:
        return [*options, f"--cpus-per-gpu={_CORES_PER_GPU}"]
    gpus = sum(allocation.gpus_in(named.get("--gres", ""))) or asked.gpus_per_node
    return [*options, f"--cpus-per-task={_CORES_PER_GPU * gpus}"]


def _amendments(asked: Slurm, sqlite_file: Path | None) -> list[str]:
    """Options that follow the user's, and replace them."""
    given, options = _given(asked), []
    if "--gres" in given and asked.gpus_per_node and not _gpu_options(asked):  # only the last --gres counts
        options.append(f"--gres=gpu:{asked.gpus_per_node},{given['--gres']}")
    if "--array" in given and sqlite_file:  # singleton does not make the tasks of one array take turns
        options.append(f"--array={given['--array'].partition('%')[0]}%1")
    return options


def script(spec: Spec, sqlite_file: Path | None, lines: list[str], driver: list[str]) -> str:
    """`lines` of shell come before the command `driver`."""
    asked = spec.resources.slurm or Slurm()
    options = _resources(asked)
    options += [f"--{name}={value}" for name in ("partition", "account") if (value := getattr(asked, name))]
    if sqlite_file:  # jobs on one SQLite file share a name, and so take turns
        name = hashlib.sha256(str(sqlite_file).encode()).hexdigest()[:8]
        options += [f"--job-name=sweeper-{name}", "--dependency=singleton"]
    else:
        options.append(f"--job-name=sweeper-{spec.study}")
    output = str(StudyFolder(spec.folder).jobs).replace("%", "%%")
    options += [f"--output={output}/%j.log", "--open-mode=append", "--requeue"]
    options += [f"--signal=B:USR1@{min(300, _minutes(asked.time) * 15) or 300}", *asked.sbatch_args]
    options += _amendments(asked, sqlite_file)
    head = ["#!/bin/bash", *(f"#SBATCH {_quoted(option)}" for option in options), "", *asked.setup]
    return "\n".join([*head, *lines, "", f"{shlex.join(driver)} &", _BODY])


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
