"""Every file name under a study's folder."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FINAL_PREFIX = "final-"  # of a child study that trains a final model, and of its folder


@dataclass(frozen=True)
class Folder:
    path: Path


def entry(name: str) -> Any:
    """Declares a file or a folder of that name inside a `Folder`."""
    return property(lambda folder: folder.path / name)


class AttemptFolder(Folder):
    request: Path = entry("request.json")
    events: Path = entry("events.jsonl")
    decision: Path = entry("verdict.json")
    answers: Path = entry("answers")  # where a script's ranks agree whether to go on
    successor: Path = entry("next.json")  # names the attempt that a reused worker serves next
    exit_status: Path = entry("exit-status")
    launcher_log: Path = entry("launcher.log")
    orders: Path = entry("nodes.json")  # what each node of a cluster runs
    notice: Path = entry("notice")  # exists once the cluster has warned the worker that it will be pre-empted
    compiling: Path = entry("compiling")  # exists once the attempt may run compiled code
    scratch: Path = entry("partial")  # where checkpoints and weights are written before they are renamed into place

    @property
    def trial(self) -> "TrialFolder":
        return TrialFolder(self.path.parent)

    def arrival(self, node_rank: int) -> Path:
        """Returns the file that a cluster's node writes as the worker starts there. It names a free port there."""
        return self.path / f"node-{node_rank}"

    def failure(self, rank: int) -> Path:
        return self.path / f"failure-{rank}.json"

    def failures(self) -> list[Path]:
        return list(self.path.glob("failure-*.json"))

    def scored(self, count: int) -> Path:
        """Returns the file that exists once rank 0 has scored the answers of so many evaluations."""
        return self.path / f"scored-{count}"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def weights(self, step: int) -> Path:
        return self.path / f"weights-{step}"

    @staticmethod
    def step_of(weights: str) -> int:
        return int(weights.rpartition("-")[2])


class CheckpointFolder(Folder):
    answers: Path = entry("answers.json")  # those of its weights, if an evaluation has generated them


class KeptFolder(Folder):
    """Holds a copy of what a script had saved at its best evaluation within the limits."""

    note: Path = entry("kept.json")

    def copy(self, name: str) -> Path:
        return self.path / name


class TrialFolder(Folder):
    weights: Path = entry("weights")
    past_limit: Path = entry("past-limit")  # what a script saved last, if a better evaluation was past a limit
    script_checkpoint: Path = entry("checkpoint")

    @property
    def kept(self) -> KeptFolder:
        return KeptFolder(self.path / "kept")

    def attempt(self, number: int) -> AttemptFolder:
        return AttemptFolder(self.path / f"attempt-{number}")

    def log(self, rank: int = 0) -> Path:
        return self.path / f"rank-{rank}.log"

    def trace(self, rank: int) -> Path:
        return self.path / f"trace-{rank}.json"

    def snapshots(self) -> list[Path]:
        """Returns every attempt's checkpoints and candidate weights, whole or not."""
        return [path for path in self.path.glob("attempt-*/*") if path.is_dir()]

    def scratches(self) -> list[Path]:
        return [AttemptFolder(path).scratch for path in self.path.glob("attempt-*")]


class StudyFolder(Folder):
    marker: Path = entry("study.json")  # holds the id of the study that owns this folder, and its format
    lock: Path = entry("lock")  # for what only one process should do: migrating it, or scoring the test set
    trials: Path = entry("trials")
    data: Path = entry("tokens")
    wandb: Path = entry("wandb")
    wandb_log: Path = entry("wandb.log")
    confirm: Path = entry("confirm")  # the folder of the child study that retrains the finalists
    smoke: Path = entry("smoke")
    tools: Path = entry("errands")  # the attempts that score or merge saved weights
    jobs: Path = entry("slurm")  # the batch script, the ids of the jobs that were submitted, and their output
    scorer_imports: Path = entry("scorer-imports")  # which of the user's modules each scorer has imported when called
    compiled: Path = entry("compiled")  # the compiler's cache

    def child(self, name: str) -> "StudyFolder":
        """Returns the folder of the child study called `name`."""
        return StudyFolder(self.path.parent / name)

    def trial(self, number: int) -> TrialFolder:
        return TrialFolder(self.trials / str(number))

    def worker(self, marker: str) -> AttemptFolder:
        """Returns the folder that marks a worker. In a copy of a study, the stored path leads to the original's."""
        stored = Path(marker)
        here = self.trials.joinpath(*stored.parts[-2:])
        if stored.resolve() == here.resolve():
            return AttemptFolder(stored)
        return AttemptFolder(here)

    def own_paths(self) -> list[Path]:
        """Returns all that sweeper writes here. The folder may hold a user's own files too."""
        others = [self.confirm, self.smoke, self.tools, self.jobs, self.scorer_imports, self.compiled]
        others += self.path.glob(f"{FINAL_PREFIX}[0-9]*-??????")  # the trial, and a digest of the rows
        return [self.trials, self.data, self.wandb, self.wandb_log, *others, self.lock, self.marker]


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
