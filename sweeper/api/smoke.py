"""`run --smoke`: the space's extremes for a few steps, and what the whole study would cost."""

import dataclasses
import itertools
import math
import shutil
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from sweeper.data.prepared import Prepared
from sweeper.data.summary import SplitSummary
from sweeper.driver import disk
from sweeper.driver.kinds import Setup
from sweeper.errors import InputError, RunError
from sweeper.protocol import curves
from sweeper.protocol.folders import StudyFolder
from sweeper.protocol.messages import Params
from sweeper.search.budget import Ledger, most_parked
from sweeper.session.child_studies import open_child, run_child
from sweeper.session.preflight import set_up
from sweeper.spec.budget import checked_budget
from sweeper.spec.loading import Overrides, SpecSource, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.spec.space import extremes
from sweeper.store.database import Database, choose_url
from sweeper.store.records import TrialRecord
from sweeper.tracking.terminal import Screen

STEPS = 4


def smoke(
    source: SpecSource,
    *,
    overrides: Overrides = (),
    trials: int | None = None,
    budget: float | str | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Trains the extremes of the search space for a few steps, and projects the study's time and disk from them.

    It creates no study, so the spec is still free to change. The tokens that it prepares are kept.
    """
    spec, workdir = load_with_folder(source, overrides)
    totals = {"sweep.trials": trials, "sweep.budget": checked_budget(budget)}
    spec = spec.with_settings({name: value for name, value in totals.items() if value is not None})
    if not spec.kind.knows_training:
        raise InputError("--smoke cannot shorten your own script. Try it with --trials 1.")
    folder = StudyFolder(spec.folder).smoke
    with Screen(None if quiet else sys.stdout, noun="Smoke run") as screen:
        setup = set_up(spec, workdir, None, screen.say, trust_data=False)
        if setup.faults:
            raise RunError(f"The smoke run did not pass: {next(iter(setup.faults.values()))}")
        runs = _run_extremes(spec, setup, folder, screen)
    weights_bytes = _measure_and_remove_weights(folder, runs)
    _refuse_failures(runs)
    return {
        "runs": [_run_fields(run) for run in runs],
        **_projection(spec, setup, runs, weights_bytes),
        "free_disk_bytes": shutil.disk_usage(folder).free,
    }


def _run_extremes(spec: Spec, setup: Setup, folder: Path, screen: Screen) -> list[TrialRecord]:
    """Runs each variant's extreme points, the largest first, as a child study with a store of its own."""
    shutil.rmtree(folder, ignore_errors=True)
    database = Database(choose_url(str(folder / "smoke.db")))
    child, child_setup = open_child(database, setup, purpose="smoke", parent="smoke", evaluate_at=[1.0], timeout=None)
    unshared = [dataclasses.replace(slot, seats=1) for slot in setup.slots]  # a neighbour would spoil the timing
    child_setup = dataclasses.replace(child_setup, slots=unshared)
    with child.change() as change:
        for variant in spec.variants:
            for point in reversed(extremes(variant.space)):
                change.add(point, overrides=_shortened(setup, variant.key, point))
    return run_child(child, child_setup, screen)


def _shortened(setup: Setup, variant: str, point: Params) -> Params:
    """Returns the setting that ends a trial after `STEPS` steps at most."""
    train = setup.variants[variant].spec.train_with(point)
    if train.max_steps:
        return {"max_steps": min(train.max_steps, STEPS)}
    examples = _training_set(setup, variant).examples
    return {"epochs": min(train.epochs, STEPS * train.batch_size / examples)}


def _training_set(setup: Setup, variant: str) -> SplitSummary:
    return Prepared(setup.variants[variant].data_path).read_summary().train


def _measure_and_remove_weights(folder: Path, runs: list[TrialRecord]) -> int:
    """Removes the runs' weights, and returns the bytes of the largest."""
    saved = [StudyFolder(folder).trial(run.number).weights for run in runs]
    sizes = [sum(file.stat().st_size for file in weights.glob("*")) for weights in saved]
    disk.remove(saved)
    return max(sizes)


def _refuse_failures(runs: list[TrialRecord]) -> None:
    for run in runs:
        if run.state in ("failed", "oom"):
            raise RunError(f"The smoke run did not pass: {run.error}")
    if not any(run.state == "complete" for run in runs):
        raise RunError("No smoke run reached its end, so nothing can be projected. Lower the learning rates.")


def _run_fields(run: TrialRecord) -> dict[str, Any]:
    return {
        "params": run.params,
        "state": run.state,
        "peak_memory_bytes": run.peak_memory_bytes,
        "micro_batch_size": run.micro_batch_size,
        "tokens_per_second": run.latest.get("tokens_per_second"),
    }


def _projection(spec: Spec, setup: Setup, runs: list[TrialRecord], weights_bytes: int) -> dict[str, Any]:
    """Returns the trials, time and disk that the whole study would take if no trial were stopped early."""
    complete = [run for run in runs if run.state == "complete"]
    seconds_by_variant = defaultdict(list)
    for run in complete:
        seconds_by_variant[run.variant].append(_full_trial_seconds(spec, setup, run))
    mean_seconds = statistics.fmean(itertools.chain.from_iterable(seconds_by_variant.values()))
    costliest_seconds = max(map(statistics.fmean, seconds_by_variant.values()))
    affordable = _affordable_trials(spec, setup, mean_seconds=mean_seconds, costliest_seconds=costliest_seconds)
    trials = max(1, int(min(spec.most_trials, affordable)))
    concurrent = min(trials, len(setup.slots))
    # While a checkpoint is replaced there are two, each with Adam's two states, beside two sets of best weights.
    copies_of_weights = min(trials, spec.sweep.keep_top) + 8 * concurrent + 4 * most_parked(spec)
    return {
        "trials": trials,
        "projected_trial_seconds": mean_seconds,
        "projected_seconds": mean_seconds * math.ceil(trials / concurrent),
        "projected_disk_bytes": weights_bytes * copies_of_weights,
    }


def _full_trial_seconds(spec: Spec, setup: Setup, run: TrialRecord) -> float:
    """Returns how long this run would have taken at its full length, with all its evaluations."""
    training_set = _training_set(setup, run.variant)
    train = setup.variants[run.variant].spec.train_with(run.params)
    epoch_tokens: float = training_set.tokens
    if train.task.learns_from_rewards:  # its speed counts the sampled tokens
        epoch_tokens = training_set.examples * train.group_size * (run.latest[curves.ANSWER_LENGTH] or 0)
    tokens = train.epochs_of(training_set.examples) * epoch_tokens
    training = tokens / (run.latest["tokens_per_second"] or 1)
    evaluating = len(spec.sweep.evaluate_at) * (run.eval_seconds or 0)
    return float(training + evaluating)


def _affordable_trials(spec: Spec, setup: Setup, *, mean_seconds: float, costliest_seconds: float) -> float:
    """Returns how many trials of the mean length the budget buys."""
    ledger = Ledger(spec.sweep.budget, [])
    if ledger.total is None:
        return math.inf
    if ledger.counts_time:
        trials_per_device_hour = 3600 / mean_seconds / setup.slots[0].device_count
        return ledger.total * trials_per_device_hour
    return ledger.total * (costliest_seconds / mean_seconds)  # A budget's full trial is one of the costliest variant.
