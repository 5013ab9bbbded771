"""Opens, fills and closes a trial's run in W&B."""

import hashlib
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from sweeper.errors import RunError
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import view_of
from sweeper.tracking.wandb import compat
from sweeper.tracking.wandb.values import public_params
from sweeper.wording import names_text, value_text

WAIT_SECONDS = 20
MOST_DELETIONS = 50

_SHORT = {"learning_rate": "lr", "weight_decay": "wd", "lora_r": "r", "batch_size": "bs", "lora_alpha": "alpha"}
# `learning_rate` names the hyperparameter, so the schedule's value goes by another name.
_CURVES = {"learning_rate": "train_learning_rate"}
# A reason or an error may quote a row or a path, and `weights` is a path.
_NOT_IN_SUMMARY = ("number", "params", "metrics", "history", "weights", "reason", "error")


class DataRefused(RunError):
    """The server opened a run, and then did not take its data."""


def run_id(study: StudyRecord, number: int) -> str:
    """Returns an id that is always the same for one trial, so that sending it again never makes a second run."""
    return f"{hashlib.sha256(study.uid.encode()).hexdigest()[:10]}t{number}"


def summary_id(study: StudyRecord) -> str:
    return run_id(study, 0).removesuffix("t0") + "summary"


def _config(study: StudyRecord, trial: TrialRecord) -> dict[str, Any]:
    """Returns a flat config, as the parallel-coordinates and importance panels need.

    Of a script it has only the searched values, since its arguments may hold secrets.
    """
    spec = study.variant(trial.variant).spec
    params = public_params(study, trial)
    if not spec.kind.knows_training:
        return params
    model, _ = spec.built_in()
    searched = {config_name(name): value for name, value in params.items()}
    about = {"model": names_text([model.name]), "quantization": model.quantization, "seed": spec.seed}
    return spec.train.in_effect() | searched | about


def config_name(name: str) -> str:
    """Returns a searched name without its dots: W&B reads a dot as nesting, and `model` is taken."""
    return name.replace(".", "_")


def x_axis(study: StudyRecord) -> str:
    if study.spec.kind.knows_training:
        return "examples_seen"
    return "progress"


def first_not_deleted(id: str, start_as: Callable[[str], Any], on_deleted: Callable[[], None]) -> Any:
    """Starts a run under its id, or else under a successor of it: W&B refuses the id of a deleted run for good.

    The successors come in a fixed order, so none is made twice.
    """
    for count in itertools.count():
        try:
            return start_as(f"{id}r{count}" if count else id)
        except wandb.Error as error:
            if "previously created and deleted" not in str(error) or count >= MOST_DELETIONS:
                raise
            on_deleted()


def open_run(study: StudyRecord, trial: TrialRecord, id: str, folder: Path, online: bool, wins: bool = False) -> Any:
    params = public_params(study, trial)
    values = " ".join(f"{_SHORT.get(name, name)}={value_text(value)}" for name, value in params.items())
    name = f"trial-{trial.number} {values}".strip()
    run = start(study, id, name=name, kind="trial", folder=folder, online=online, config=_config(study, trial))
    tags = list(study.spec.wandb.tags)
    if wins:
        tags.append("winner")
    run.tags = tags
    run.define_metric("*", step_metric=x_axis(study))
    return run


def start(
    study: StudyRecord,
    id: str,
    *,
    name: str,
    kind: str,
    folder: Path,
    online: bool,
    config: dict[str, Any] | None = None,
) -> Any:
    spec = study.spec
    # This process only copies from the store: its console, machine and code say nothing about the trial.
    settings = wandb.Settings(
        init_timeout=WAIT_SECONDS,
        finish_timeout=WAIT_SECONDS,
        finish_timeout_raises=True,
        console="off",
        host="",
        sagemaker_disable=True,
        disable_job_creation=True,
        symlink=False,
        disable_git=True,
        save_code=False,
        x_save_requirements=False,
        x_disable_stats=True,
        x_disable_meta=True,
        x_disable_machine_info=True,
    )
    return _init(
        id=id,
        name=name[:120],
        project=spec.wandb.project,
        entity=spec.wandb.entity,
        group=study.name,
        job_type=kind,
        tags=spec.wandb.tags,
        config=config,
        dir=folder,
        mode="online" if online else "offline",
        resume="allow" if online else None,
        reinit="create_new",
        settings=settings,
    )


def _init(id: str, **options: Any) -> Any:
    """Starts a run, and waits a little if its id is still in use.

    The client holds on to the id of a run that failed to start, and lets go of any id a moment after it is told.
    """
    deadline = time.monotonic() + 3
    while True:
        try:
            return wandb.init(id=id, **options)
        except Exception as error:
            if "is in use" in str(error) and time.monotonic() < deadline:
                time.sleep(0.1)
                continue
            compat.release_id(id)
            raise


def log_points(run: Any, points: list[dict[str, Any]], start: int) -> None:
    """Logs each point with its place in the curve as its step. W&B drops steps that it already has."""
    for step, point in enumerate(points, start):
        known = {_CURVES.get(name, name): value for name, value in point.items() if value is not None}
        run.log(known, step=step, commit=True)


def close_run(run: Any, study: StudyRecord, trial: TrialRecord) -> None:
    view = view_of(trial, study)
    summary = view.to_dict() | view.metrics | {"trial": trial.number}
    for name in _NOT_IN_SUMMARY:
        del summary[name]
    # A score of None replaces the last one logged, so that a diverged trial cannot look good in a panel.
    run.summary.update(summary | {study.spec.sweep.metric: view.value})
    has_failed = trial.state in ("failed", "oom")
    finish(run, exit_code=1 if has_failed else 0)


def finish(run: Any, exit_code: int = 0) -> None:
    refusal = compat.finish(run, exit_code)
    if refusal is not None:
        raise DataRefused(refusal)
