"""`run --smoke`: the space's extremes for a few steps, and what the whole study would cost."""

import math
import shutil
import statistics
import sys
from typing import Any

from sweeper.data.prepared import Prepared
from sweeper.driver import disk
from sweeper.errors import InputError, RunError
from sweeper.protocol.folders import StudyFolder
from sweeper.search.budget import Ledger, most_parked
from sweeper.session.child_studies import open_child, run_child
from sweeper.session.preflight import set_up
from sweeper.spec.budget import checked_budget
from sweeper.spec.loading import Overrides, SpecSource, load_with_folder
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
    """Creates no study, so the spec is still free to change. The tokens that it prepares are kept."""
    spec, workdir = load_with_folder(source, overrides)
    given = {"sweep.trials": trials, "sweep.budget": checked_budget(budget)}
    spec = spec.with_settings({name: value for name, value in given.items() if value is not None})
    if not spec.kind.knows_training:
        raise InputError("--smoke cannot shorten your own script. Try it with --trials 1.")
    folder = StudyFolder(spec.folder).smoke
    with Screen(None if quiet else sys.stdout, noun="Smoke run") as screen:
        setup = set_up(spec, workdir, None, screen.say, trust_data=False)
        if setup.faults:
            raise RunError(f"The smoke run did not pass: {next(iter(setup.faults.values()))}")
        sizes = {key: Prepared(variant.data_path).read_summary().train for key, variant in setup.variants.items()}
        shutil.rmtree(folder, ignore_errors=True)
        database = Database(choose_url(str(folder / "smoke.db")))
        child, child_setup = open_child(database, setup, "smoke", "smoke", evaluate_at=[1.0], timeout=None)
        with child.change() as change:
            for key, point in ((each.key, point) for each in spec.variants for point in reversed(extremes(each.space))):
                train, data = setup.variants[key].spec.train_with(point), sizes[key]
                short = {"epochs": min(train.epochs, STEPS * train.batch_size / data.examples)}
                change.add(point, overrides={"max_steps": min(train.max_steps, STEPS)} if train.max_steps else short)
        runs = run_child(child, child_setup, screen)
    saved = [StudyFolder(folder).trial(run.number).weights for run in runs]
    weights = max(sum(file.stat().st_size for file in path.glob("*")) for path in saved)
    disk.remove(saved)
    if broken := [run for run in runs if run.state in ("failed", "oom")]:
        raise RunError(f"The smoke run did not pass: {broken[0].error}")
    if not (done := [run for run in runs if run.state == "complete"]):
        raise RunError("No smoke run reached its end, so nothing can be projected. Lower the learning rates.")

    def seconds(run: TrialRecord) -> float:
        data, train = sizes[run.variant], setup.variants[run.variant].spec.train_with(run.params)
        training = train.epochs_of(data.examples) * data.tokens / (run.latest["tokens_per_second"] or 1)
        return float(training + len(spec.sweep.evaluate_at) * (run.eval_seconds or 0))

    each = statistics.fmean(map(seconds, done))
    # A budget's full trial is one of the costliest variant.
    costliest = max(
        statistics.fmean(seconds(run) for run in done if run.variant == key) for key in {run.variant for run in done}
    )
    ledger, slot = Ledger(spec.sweep.budget, []), setup.slots[0]
    afforded = (ledger.total or math.inf) * (
        3600 / each / slot.device_count if ledger.counts_time else costliest / each
    )
    count = max(1, int(min(spec.most_trials, afforded)))
    at_once = min(count, len(setup.slots))
    return {
        "runs": [
            {"params": run.params, "state": run.state, "peak_memory_bytes": run.peak_memory_bytes}
            | {"micro_batch_size": run.micro_batch_size, "tokens_per_second": run.latest.get("tokens_per_second")}
            for run in runs
        ],
        "trials": count,
        "projected_trial_seconds": each,
        "projected_seconds": each * -(-count // at_once),
        # While a checkpoint is replaced there are two, each with Adam's two states, beside two sets of best weights.
        "projected_disk_bytes": weights * (min(count, spec.sweep.keep_top) + 8 * at_once + 4 * most_parked(spec)),
        "free_disk_bytes": shutil.disk_usage(folder).free,
    }
