"""Tries a sampler and a pruner that the spec names by class on made-up scores, before any trial is paid for."""

import random
from pathlib import Path

from sweeper.errors import InputError
from sweeper.protocol.history import HistoryPoint
from sweeper.search import pruning, sampling
from sweeper.search.ranking import as_reported
from sweeper.search.threads import on_one_core
from sweeper.search.trials import Context
from sweeper.spec import classes
from sweeper.spec.settings import Spec
from sweeper.spec.variants import Variant
from sweeper.store.records import TrialRecord

# Optuna's samplers begin with random trials, ten unless they are told otherwise. Some import a package only after them.
USUAL_STARTUP = 10


def rehearse(spec: Spec, folder: Path) -> None:
    """Runs a made-up study of the variant with the most searched names. `folder` holds a user's own classes."""
    sweep = spec.sweep
    if isinstance(sweep.sampler, str) and isinstance(sweep.pruner, str):
        return
    if isinstance(sweep.sampler, str):
        spec = spec.with_settings({"sweep.sampler": "random"})
    variant = max(spec.variants, key=lambda variant: len(variant.space) - len(variant.values))
    context = Context(folder)
    trials: list[TrialRecord] = []
    with on_one_core():
        for _ in range(int(min(_startup_trials(spec) + 2, spec.points))):
            trial = _sample(spec, variant, trials, context)
            if trial is None:
                return
            _train(spec, trial, trials, context)
            trials.append(trial)


def _startup_trials(spec: Spec) -> int:
    """Returns how many random trials the sampler begins with."""
    sampler = spec.sweep.sampler
    if isinstance(sampler, str):
        return USUAL_STARTUP
    arguments = sampler.get("args")
    if not isinstance(arguments, dict):
        return USUAL_STARTUP
    count = arguments.get("n_startup_trials")
    return count if isinstance(count, int) else USUAL_STARTUP


def _sample(spec: Spec, variant: Variant, trials: list[TrialRecord], context: Context) -> TrialRecord | None:
    try:
        proposal = sampling.ask_sampler(spec, variant, as_reported(spec, trials), context)
    except Exception as error:  # a user's class may raise anything
        raise _refusal(spec, "sampler", error) from None
    if proposal is None:
        return None
    return TrialRecord(len(trials), proposal.params, "running", variant=variant.key, optuna_attrs=proposal.optuna_attrs)


def _train(spec: Spec, trial: TrialRecord, others: list[TrialRecord], context: Context) -> None:
    """Gives the trial random scores. The pruner is asked at each evaluation, and its answers are ignored."""
    scores = random.Random(trial.number)
    for progress in spec.sweep.evaluate_at:
        trial.progress = progress
        trial.history.append(
            HistoryPoint(progress, {objective.metric: scores.random() for objective in spec.objectives})
        )
        if progress < 1 and not isinstance(spec.sweep.pruner, str):
            judged, *peers = as_reported(spec, [trial, *others])
            try:
                pruning.judge(spec, judged, peers, progress, context)
            except Exception as error:
                raise _refusal(spec, "pruner", error) from None
    trial.state = "complete"


def _refusal(spec: Spec, role: str, error: Exception) -> InputError:
    name = classes.name_of(getattr(spec.sweep, role))
    cause = error
    if isinstance(error.__cause__, ModuleNotFoundError):
        cause = error.__cause__
    message = f"sweep.{role}: {name} fails when it is tried on this search: {type(cause).__name__}: {cause}"
    if isinstance(cause, ModuleNotFoundError):
        message += f"\n  Install the package that has {cause.name}."
    return InputError(message)
