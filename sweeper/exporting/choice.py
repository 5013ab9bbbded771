"""Which trial is exported, and what its weights scored."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sweeper.api.study import Study
from sweeper.errors import InputError, RunError
from sweeper.models.checkpoints import INDEX_FILE
from sweeper.protocol.examples import Examples
from sweeper.spec.adapters import ADAPTER_WEIGHTS
from sweeper.store.records import StudyRecord
from sweeper.store.studies import require_study
from sweeper.store.views import Trial
from sweeper.wording import score_text


@dataclass(frozen=True)
class Scored:
    """A model's results on the eval set."""

    scores: dict[str, Any]
    examples: Examples


@dataclass(frozen=True)
class Choice:
    study: Study
    record: StudyRecord  # with the model and the data of the trial's variant
    trial: Trial
    weights: Path
    scored: Scored
    is_winner: bool


def choose(study: Study, number: int | None, prefer: str | None) -> Choice:
    """Trial `number`, or else the winner if it is no worse than the untuned model."""
    if not study.spec.kind.keeps_weights:
        raise InputError(
            "This study ran your own script, so there is nothing to export. sweeper best shows its folder."
        )
    winner = (study.status()["best"] or {}).get("number")  # none where every trial is past a limit
    trial = study.best(prefer) if number in (None, winner) else study.trial(number)
    trial = _with_weights(study, trial)
    with study.store.read() as reader:
        record = reader.study.of(reader.trial(trial.number).variant)
    weights = Path(trial.weights or "")
    choice = Choice(study, record, trial, weights, _scored(study, trial), trial.number == winner)
    if number is None:
        _refuse_worse_than_untuned(choice)
    _check_weights(weights, f"Remove {weights}, and {_train_again(study, trial)}")
    return choice


def _with_weights(study: Study, trial: Trial) -> Trial:
    """The trial itself, or a retry of it."""
    if trial.state != "complete":
        raise InputError(f"Trial {trial.number} is {trial.state}. Only a complete trial has weights.")
    if trial.weights:
        return trial
    for retry in study.trials():
        if retry.retry_of == trial.number and retry.weights and (trial.past_limit or not retry.past_limit):
            return retry
    raise InputError(f"The weights of trial {trial.number} were not kept. To get them, {_train_again(study, trial)}")


def _train_again(study: Study, trial: Trial) -> str:
    return f"train it again: sweeper retry {study.argument} {trial.number} && sweeper resume {study.argument}"


def _scored(study: Study, trial: Trial) -> Scored:
    """Where a trial's own weights were not kept, `confirm` gave it those of another seed's run."""
    record = study.record()
    if Path(trial.weights or "").is_relative_to(record.folder.confirm):
        study = Study(require_study(study.store.database, f"{record.name}/confirm"))
        trial = next(run for run in study.trials() if run.weights == trial.weights)
    with study.store.read() as reader:
        examples = reader.examples(trial.number, trial.selected_at)
    scores = {"eval_loss": trial.eval_loss}
    if not study.spec.train.task.has_head:
        scores["perplexity"] = trial.perplexity
    return Scored(scores | trial.metrics, examples)


def _refuse_worse_than_untuned(choice: Choice) -> None:
    objective = choice.record.spec.objective
    tuned = choice.scored.scores[objective.metric]
    untuned = (choice.record.baseline or {}).get(objective.metric)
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
