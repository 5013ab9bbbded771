"""Computes what a preference trial needs of the untuned model, while its own model is still that."""

import functools
from collections.abc import Callable

import numpy as np

from sweeper.data.tokens.token_files import Split
from sweeper.training.trial import Trial


def complete_reference(trial: Trial, may_go_on: Callable[[], bool]) -> bool:
    """Computes the reference's missing parts, and returns False if it was told to stop. Every rank must call it.

    Call it before the first step, and before a checkpoint is loaded.
    """
    reference = trial.worker.reference
    engine = trial.engine
    incomplete = [(split, rows) for split, rows in _needed_rows(trial) if reference.missing(split, rows)]
    for split, rows in incomplete:
        trial.worker.find_shortcuts(engine)
        engine.wrapped.eval()
        compute = functools.partial(trial.evaluator.outputs, engine.model, engine.wrapped, split)
        is_filled = reference.fill(split, rows, compute, may_go_on)
        engine.reshard()
        if not is_filled:
            return False
    return True


def _needed_rows(trial: Trial) -> list[tuple[Split, np.ndarray]]:
    needed = []
    if trial.settings.task.needs_reference:
        eval_split = trial.worker.eval_data.split
        needed.append((eval_split, np.arange(len(eval_split))))
    if trial.loss.trains_on_reference:
        schedule = trial.schedule
        first_epoch = range(min(trial.last_step, schedule.steps_per_epoch))
        needed.append((trial.worker.train_split, np.concatenate([schedule.rows(step) for step in first_epoch])))
    return needed
