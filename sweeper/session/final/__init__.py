"""Trains a trial's recipe once on every row but the test set's. The run is a child study's, so it is never ranked."""

import dataclasses
import hashlib
import math
import tempfile
from pathlib import Path

from sweeper.data import all_rows
from sweeper.data.later_rows import LaterRows
from sweeper.data.prepare import cached_in, check
from sweeper.data.prepared import Prepared, TrainedLengths
from sweeper.driver.kinds import ReadyVariant, Setup
from sweeper.errors import RunError
from sweeper.protocol.folders import FINAL_PREFIX
from sweeper.session import control
from sweeper.session.child_studies import open_child, run_child
from sweeper.session.inputs import locate_model, quiet_libraries
from sweeper.store.records import TrialRecord, VariantRecord
from sweeper.store.studies import StudyStore
from sweeper.tracking.terminal import Screen


@dataclasses.dataclass(frozen=True)
class FinalRun:
    store: StudyStore  # the child study's
    run: TrialRecord  # a complete one
    tokens: Prepared
    weights: Path


def train(store: StudyStore, variant: VariantRecord, trial: TrialRecord, setup: Setup, screen: Screen) -> FinalRun:
    """Starts or continues the run, and returns it once it is complete. `setup` is of the trial's variant alone."""
    ready = setup.variants[variant.key]
    purpose = _purpose(trial, Prepared(ready.data_path))
    folder = variant.study.folder.child(f"{store.name}/{purpose}")
    tokens = cached_in(folder.data, "all-rows", lambda into: _write_tokens(ready, variant, into))
    setup = _for_one_run(setup, variant, trial, tokens)
    check(ready.spec, locate_model(ready.spec, variant), tokens)

    # It is evaluated only where it stops, since it trains on the eval rows. It takes longer than the trials did.
    child, setup = open_child(
        store.database, setup, purpose, parent=store.uid, evaluate_at=[1.0], select="last", trial_timeout=None
    )
    if _add_missing_run(child, trial):
        screen.say(_announcement(child, trial, setup))
    with control.serving(child.database):
        run = run_child(child, setup, screen)[-1]
    if run.state != "complete":
        raise RunError(
            f"The final run of trial {trial.number}'s recipe ended as {run.state}: {run.reason}\n"
            f"  The same command starts it again. To export the trial itself: sweeper export {store.argument} DIR"
        )
    return FinalRun(child, run, tokens, weights=folder.trial(run.number).weights)


def _purpose(trial: TrialRecord, tokens: Prepared) -> str:
    """Names the child study by the trial and the rows. Another test set leaves other rows to train on."""
    test = tokens.read_summary().test
    rows = repr([tokens.digest(), test and test.digest])
    return f"{FINAL_PREFIX}{trial.number}-{hashlib.sha256(rows.encode()).hexdigest()[:6]}"


def _write_tokens(ready: ReadyVariant, variant: VariantRecord, into: Prepared) -> None:
    stored = Prepared(ready.data_path)
    model, data = ready.spec.built_in()
    if not (variant.eval_rows and data.sources("eval")):
        all_rows.write(stored, eval_rows=stored, into=into)
        return
    # The tokens of searched variants have only those rows of `data.eval` that were chosen for all of them.
    with tempfile.TemporaryDirectory() as folder, quiet_libraries():
        eval_rows = Prepared(Path(folder, "eval"))
        files = locate_model(ready.spec, variant)
        tokenizer = stored.tokenizer if model.adapter else None
        labels = stored.split("train").label_names
        with LaterRows(ready.spec, files, eval_rows, tokenizer=tokenizer, labels=labels) as rows:
            rows.read()
            rows.save(set(rows.example_rows), stored.trained_tokens())
        all_rows.write(stored, eval_rows=eval_rows, into=into)


def _for_one_run(setup: Setup, variant: VariantRecord, trial: TrialRecord, tokens: Prepared) -> Setup:
    """Returns the setup of a study that searches nothing, and has the trial's hyperparameters and these tokens."""
    ready = setup.variants[variant.key]
    spec = ready.spec.with_settings({"train": ready.spec.train_with(trial.params), "search": {}})
    lengths = TrainedLengths.of(tokens, spec)
    ready = dataclasses.replace(
        ready,
        spec=spec,
        data_path=tokens.path,
        examples=tokens.read_summary().train.examples,
        longest=lengths.longest,
        target_share=lengths.target_share,
    )
    return dataclasses.replace(
        setup,
        spec=spec,
        variants={variant.key: ready},
        untuned={variant.key: variant.baseline},
        complete_at=trial.selected_at or 1.0,
    )


def _add_missing_run(child: StudyStore, trial: TrialRecord) -> bool:
    """Adds a run, unless one is under way or has its weights. Returns whether there is anything to train."""
    with child.change() as change:
        for run in change.trials():
            if run.is_open:
                return True
            if run.state == "complete" and change.study.folder.trial(run.number).weights.exists():
                return False
        change.add({}, stands_for=trial.number, variant=trial.variant)
    return True


def _announcement(child: StudyStore, trial: TrialRecord, setup: Setup) -> str:
    examples = setup.variants[trial.variant].examples
    line = f"Training the recipe of trial {trial.number} on {examples:,} examples, as {child.name}."
    if setup.complete_at < 1:
        line += f" It stops at {setup.complete_at:.0%} of its schedule, where that trial was best."
    passes = setup.complete_at * setup.spec.train.epochs_of(examples)
    if passes < 1:
        line += f" So short a run sees only about {math.ceil(passes * examples):,} of the examples."
    return f"{line} Its eval scores will be of rows that it trains on."
