"""Finds the weights of the trial to export, and what they scored."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sweeper.errors import InputError, RunError
from sweeper.models.checkpoints import INDEX_FILE
from sweeper.protocol.examples import Examples
from sweeper.spec.inputs.adapters import ADAPTER_WEIGHTS
from sweeper.store.records import VariantRecord
from sweeper.store.studies import StudyStore, require_study
from sweeper.store.views import Trial, view_of, winner_of
from sweeper.wording import score_text


@dataclass(frozen=True)
class Scored:
    """Holds a model's results on the eval set."""

    scores: dict[str, Any]
    examples: Examples


@dataclass(frozen=True)
class Choice:
    """Holds the trial that is exported."""

    store: StudyStore
    variant: VariantRecord  # the trial's
    trial: Trial
    weights: Path
    scored: Scored
    is_winner: bool


def choose(store: StudyStore, trial: Trial, *, is_named: bool) -> Choice:
    """Finds and checks the trial's weights. Unless the user named it, it must be no worse than the untuned model."""
    trial = _with_weights(store, trial)
    with store.read() as reader:
        variant = reader.study.variant(reader.trial(trial.number).variant)
        winner = winner_of(reader.study, reader.trials())
    choice = Choice(
        store=store,
        variant=variant,
        trial=trial,
        weights=Path(trial.weights or ""),
        scored=_scored(store, variant, trial),
        is_winner=winner is not None and winner.number == trial.number,
    )
    if not is_named:
        _refuse_worse_than_untuned(choice)
    _check_weights(choice.weights, f"Remove {choice.weights}, and {_train_again(store, trial)}")
    return choice


def _trials_of(store: StudyStore) -> list[Trial]:
    with store.read() as reader:
        return [view_of(trial, reader.study) for trial in reader.trials()]


def _with_weights(store: StudyStore, trial: Trial) -> Trial:
    """Returns the trial itself, or a retry of it."""
    if trial.state != "complete":
        raise InputError(f"Trial {trial.number} is {trial.state}. Only a complete trial has weights.")
    if trial.weights:
        return trial
    for retry in _trials_of(store):
        if retry.retry_of == trial.number and retry.weights and (trial.past_limit or not retry.past_limit):
            return retry
    raise InputError(f"The weights of trial {trial.number} were not kept. To get them, {_train_again(store, trial)}")


def _train_again(store: StudyStore, trial: Trial) -> str:
    return f"train it again: sweeper retry {store.argument} {trial.number} && sweeper resume {store.argument}"


def _scored(store: StudyStore, variant: VariantRecord, trial: Trial) -> Scored:
    """Returns what its weights scored. Where its own were not kept, `confirm` gave it those of another seed's run."""
    if Path(trial.weights or "").is_relative_to(variant.study.folder.confirm):
        store = require_study(store.database, f"{store.name}/confirm")
        trial = next(run for run in _trials_of(store) if run.weights == trial.weights)
    with store.read() as reader:
        examples = reader.examples(trial.number, trial.selected_at)
    scores = {"eval_loss": trial.eval_loss}
    if not variant.spec.train.task.has_head:
        scores["perplexity"] = trial.perplexity
    return Scored(scores | trial.metrics, examples)


def _refuse_worse_than_untuned(choice: Choice) -> None:
    objective = choice.variant.spec.objective
    tuned = choice.scored.scores[objective.metric]
    untuned = (choice.variant.baseline or {}).get(objective.metric)
    if untuned is not None and objective.better(untuned, tuned):
        number = choice.trial.number
        raise InputError(
            f"Trial {number} is worse than the untuned model: {objective.metric} {score_text(tuned)} against "
            f"{score_text(untuned)}. Nothing was exported.\n"
            "  Check the targets with sweeper data, and search lower learning rates.\n"
            f"  To export it all the same, name it with --trial {number}."
        )


def _check_weights(folder: Path, fix: str) -> None:
    files = set(folder.glob("*.safetensors"))
    if (folder / INDEX_FILE).is_file():
        shards = json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()
        files |= {folder / name for name in shards}
    for file in sorted(files) or [folder / ADAPTER_WEIGHTS]:
        try:
            safe_open(file, "np")  # it compares the file's size with what its header lists
        except (SafetensorError, OSError) as error:
            raise RunError(f"{file} is damaged or missing ({error}). {fix}") from None
