"""What a user's own training script calls. Outside a sweep these do nothing, so the script still runs alone."""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, SupportsFloat

from sweeper.client.script_channel import ScriptChannel
from sweeper.errors import InputError
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import ATTEMPT_VARIABLE, CHECKPOINT_DIR_VARIABLE, PARAMS_VARIABLE, Evaluation

LATEST = "latest"  # in the checkpoint folder: names the last checkpoint that a Trainer saved whole


def params() -> dict[str, Any]:
    """Returns this trial's searched hyperparameters."""
    return dict(json.loads(os.environ.get(PARAMS_VARIABLE, "{}")))


def checkpoint_dir() -> Path:
    """Returns where a `resumable` script saves what it needs to go on. Outside a sweep, that is a temporary folder."""
    return Path(os.environ.get(CHECKPOINT_DIR_VARIABLE) or _temporary_folder().name)


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def last_checkpoint() -> str | None:
    """Returns the last checkpoint that `SweeperCallback` saw saved, or None on a trial's first start.

    Give it to `Trainer.train(resume_from_checkpoint=...)`.
    """
    note = checkpoint_dir() / LATEST
    if not note.exists():
        return None
    path = note.read_text(encoding="utf-8")
    if path and Path(path).is_dir():
        return path
    return None


def report_metrics(progress: SupportsFloat, **metrics: SupportsFloat) -> bool:
    """Reports an evaluation at `progress`, the fraction of training done. Returns False if the script is to stop now.

    A `resumable` script then saves into `checkpoint_dir()` and exits with 0: it may be started again to go on.
    Every rank may call this and gets the same answer; only rank 0's numbers count.
    """
    fraction = _number("progress", progress)
    if not 0 <= fraction <= 1 + 1e-6:
        raise InputError(f"progress is the fraction of training done, from 0 to 1, not {progress}.")
    scores = {name: _number(name, value) for name, value in metrics.items()}
    report = Evaluation(min(fraction, 1.0), scores)
    channel = current_channel()
    return channel is None or channel.report_together(report)


def current_channel() -> ScriptChannel | None:
    """Returns this process's connection to the driver, or None outside a sweep."""
    folder = os.environ.get(ATTEMPT_VARIABLE)
    if not folder:
        return None
    return _channel(folder, _rank())


@functools.cache
def _channel(folder: str, rank: int | None) -> ScriptChannel:
    return ScriptChannel(AttemptFolder(Path(folder)), speaks=rank in (None, 0), has_peers=rank is not None)


def _rank() -> int | None:
    """Returns this process's rank, or None if the script is not distributed."""
    distributed = sys.modules.get("torch.distributed")  # ranks from mp.spawn have no RANK variable
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    if "RANK" in os.environ:
        return int(os.environ["RANK"])
    return None


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InputError(f"report_metrics takes numbers, but {name} is {value!r}.") from None
