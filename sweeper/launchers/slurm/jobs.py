"""What Slurm knows of a study's jobs."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from sweeper.errors import RunError
from sweeper.launchers.slurm import allocation
from sweeper.protocol.folders import StudyFolder

_WITH_PROCESSES = ("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "CONFIGURING")


def this_job() -> str | None:
    job = os.environ.get("SLURM_JOB_ID")
    return f"{job}/{os.environ.get('SLURM_RESTART_COUNT', '0')}" if job else None


def has_queue() -> bool:
    return shutil.which("squeue") is not None


def _queue(ids: list[str]) -> dict[str, dict[str, Any]]:
    # %A is $SLURM_JOB_ID. %i would be 12_3 for a task of an array, and 12+1 for a part of a heterogeneous job.
    query = ["squeue", "--noheader", "--states=all", "--format=%A|%T|%r", f"--jobs={','.join(ids)}"]
    # A user's defaults, such as SQUEUE_PARTITION, would hide live jobs.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        lines = allocation.command(*query, variables=variables)
    except RunError as error:
        if "Invalid job id" in str(error):  # it ended a while ago
            return {}
        raise
    rows = (line.split("|", 2) for line in lines.splitlines())
    return {id: {"id": id, "state": state, "reason": None if why == "None" else why} for id, state, why in rows}


def jobs_of(folder: StudyFolder) -> list[dict[str, Any]]:
    """The submitted jobs that Slurm still lists. Each task of an array that has started is a job of its own."""
    ids = sorted((path.stem for path in folder.jobs.glob("*.job") if not _is_copied(path)), key=int)
    if ids and has_queue():
        with contextlib.suppress(RunError):
            return sorted(_queue(ids).values(), key=lambda job: int(job["id"]))
    return []


def _is_copied(marker: Path) -> bool:
    """A job's marker names the folder that it was submitted from. A copy of that folder has none of its jobs."""
    try:
        submitted_from = marker.read_text(encoding="utf-8")
        return bool(submitted_from) and not marker.parent.samefile(submitted_from)
    except OSError:
        return False


def has_ended(job: str | None) -> bool:
    own = this_job()
    if job is None or job == own or not has_queue():
        return False
    id = job.partition("/")[0]
    if own and own.partition("/")[0] == id:  # this job, before it was requeued
        return True
    with contextlib.suppress(RunError):
        return _queue([id]).get(id, {}).get("state") not in _WITH_PROCESSES
    return False
