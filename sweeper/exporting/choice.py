"""Finds the weights of the trial to export, and what they scored."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sweeper.data.prepared import Prepared
from sweeper.errors import InputError, RunError
from sweeper.models.checkpoints import INDEX_FILE
from sweeper.protocol.examples import Scored
from sweeper.session.final import FinalRun
from sweeper.session.final.test_set import FinalTest
from sweeper.spec.inputs.adapters import ADAPTER_WEIGHTS
from sweeper.spec.limits import breach
from sweeper.store.records import VariantRecord
from sweeper.store.studies import StudyStore, require_study
from sweeper.store.views import Trial, scores_of, view_of, winner_of
from sweeper.wording import score_text


@dataclass(frozen=True)
class Final:
    """Describes a model that has a trial's recipe, and was trained on every row but the test set's."""

    tokens: Prepared
    test: FinalTest | None


@dataclass(frozen=True)
class Choice:
    """Holds the trial that is exported."""

    store: StudyStore
    variant: VariantRecord  # the trial's
    trial: Trial
    weights: Path
    scored: Scored  # on the eval set
    is_winner: bool
    final: Final | None = None  # if the weights are a final model's, and not the trial's own

    @property
    def tokens(self) -> Prepared:
        """Returns the tokens that the weights were trained on."""
        if self.final:
            return self.final.tokens
        return Prepared(self.variant.study.folder.data / str(self.variant.data))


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
        refuse_worse_than_untuned(variant, trial.number, choice.scored.scores)
    check_weights(choice.weights, f"Remove {choice.weights}, and {_train_again(store, trial)}")
    return choice


def choose_final(
    store: StudyStore, variant: VariantRecord, trial: Trial, run: FinalRun, test: FinalTest | None
) -> Choice:
    """Checks the weights of a final run of the trial's recipe."""
    check_weights(run.weights, f"Remove {run.weights}, and run this again.")
    with run.store.read() as reader:
        examples = reader.examples(run.run.number, run.run.selected_at)
    scored = Scored(scores_of(run.run), examples)
    return Choice(store, variant, trial, run.weights, scored, is_winner=False, final=Final(run.tokens, test))


def refuse_past_limit(variant: VariantRecord, trial: Trial, run: FinalRun) -> None:
    """Refuses a final model that the longer training has taken past one of `sweep.limits`."""
    if reason := breach(variant.spec.sweep.limits, scores_of(run.run), variant.baseline):
        raise RunError(
            f"The final model is past a limit: {reason}. Nothing was exported.\n"
            f"  Its weights are kept. To export them all the same, add --trial {trial.number}."
        )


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
    scores: dict[str, float | None] = {}
    if trial.eval_loss is not None:
        scores["eval_loss"] = trial.eval_loss
        if not variant.spec.train.task.has_head:
            scores["perplexity"] = trial.perplexity
    return Scored(scores | trial.metrics, examples)


def refuse_worse_than_untuned(variant: VariantRecord, number: int, scores: Mapping[str, Any]) -> None:
    objective = variant.spec.objective
    tuned = scores[objective.metric]
    untuned = (variant.baseline or {}).get(objective.metric)
    if untuned is not None and objective.better(untuned, tuned):
        raise InputError(
            f"Trial {number} is worse than the untuned model: {objective.metric} {score_text(tuned)} against "
            f"{score_text(untuned)}. Nothing was exported.\n"
            "  Check the targets with sweeper data, and search lower learning rates.\n"
            f"  To export it all the same, name it with --trial {number}."
        )


def check_weights(folder: Path, fix: str) -> None:
    files = set(folder.glob("*.safetensors"))
    if (folder / INDEX_FILE).is_file():
        shards = json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()
        files |= {folder / name for name in shards}
    for file in sorted(files) or [folder / ADAPTER_WEIGHTS]:
        try:
            safe_open(file, "np")  # it compares the file's size with what its header lists
        except (SafetensorError, OSError) as error:
            raise RunError(f"{file} is damaged or missing ({error}). {fix}") from None
