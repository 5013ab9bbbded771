"""Asks Slurm about a study's jobs."""

import os
import shutil
from pathlib import Path
from typing import TypedDict

from sweeper.errors import RunError
from sweeper.launchers.slurm import allocation
from sweeper.protocol.folders import StudyFolder

_WITH_PROCESSES = ("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "CONFIGURING")


class QueuedJob(TypedDict):
    """A job that squeue lists, as `status --json` shows it."""

    id: str
    state: str
    reason: str | None


def this_job() -> str | None:
    """Returns `ID/RESTARTS` for the job that this process is in, which tells apart the runs of a requeued job."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if not job_id:
        return None
    return f"{job_id}/{os.environ.get('SLURM_RESTART_COUNT', '0')}"


def has_queue() -> bool:
    return shutil.which("squeue") is not None


def _queue(ids: list[str]) -> dict[str, QueuedJob]:
    """Returns, by id, those of the jobs that Slurm still lists."""
    # %A is $SLURM_JOB_ID. %i would be 12_3 for a task of an array, and 12+1 for a part of a heterogeneous job.
    query = ["squeue", "--noheader", "--states=all", "--format=%A|%T|%r", f"--jobs={','.join(ids)}"]
    # A user's defaults, such as SQUEUE_PARTITION, would hide live jobs.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        output = allocation.command(*query, variables=variables)
    except RunError as error:
        if "Invalid job id" in str(error):  # it ended a while ago
            return {}
        raise
    jobs = {}
    for line in output.splitlines():
        job_id, state, reason = line.split("|", 2)
        jobs[job_id] = QueuedJob(id=job_id, state=state, reason=None if reason == "None" else reason)
    return jobs


def jobs_of(folder: StudyFolder) -> list[QueuedJob]:
    """Returns the submitted jobs that Slurm still lists. Each task of an array that has started is a job of its own."""
    ids = [marker.stem for marker in folder.jobs.glob("*.job") if not _is_copied(marker)]
    ids.sort(key=int)
    if not ids or not has_queue():
        return []
    try:
        jobs = _queue(ids)
    except RunError:
        return []
    return sorted(jobs.values(), key=lambda job: int(job["id"]))


def _is_copied(marker: Path) -> bool:
    """Returns whether a job's marker names another folder than its own. A copy of a study has none of its jobs."""
    try:
        submitted_from = marker.read_text(encoding="utf-8")
        return bool(submitted_from) and not marker.parent.samefile(submitted_from)
    except OSError:
        return False


def has_ended(job: str | None) -> bool:
    """Returns True only if it is sure that a job, as `this_job` named it, has no processes left."""
    current = this_job()
    if job is None or job == current or not has_queue():
        return False
    job_id = job.partition("/")[0]
    if current and current.partition("/")[0] == job_id:  # this job, before it was requeued
        return True
    try:
        listed = _queue([job_id]).get(job_id)
    except RunError:
        return False
    return listed is None or listed["state"] not in _WITH_PROCESSES
