"""`export`: a trial's weights in a folder that can be shipped."""

import dataclasses
import json
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.api.study import Study, open_study
from sweeper.errors import InputError
from sweeper.exporting import hub
from sweeper.exporting.choice import Choice, choose
from sweeper.exporting.folder import Written, write_folder
from sweeper.spec.loading import Overrides, SpecSource

SHOWN_ANSWERS = 3
_UNSENT_FILE = ".not-uploaded.json"


@dataclass(frozen=True)
class _Unsent:
    """An export whose upload the same command may take up again."""

    asked: list[Any]
    result: dict[str, Any]
    files: list[str]
    card: str


def export(
    name: SpecSource | Study,
    folder: str | Path,
    *,
    trial: int | None = None,
    prefer: str | None = None,
    merge: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
    overrides: Overrides = (),
    storage: str | None = None,
) -> dict[str, Any]:
    """Writes the winner, or the given `trial`, into a folder that appears whole or not at all.

    Nothing is uploaded without `push_to_hub`.
    """
    if prefer is not None and trial is not None:
        raise InputError("Give --trial or --prefer, not both.")
    if public and not push_to_hub:
        raise InputError("--public goes with --push-to-hub REPO, which is missing.")
    folder = Path(folder).absolute()
    choice = _choose(open_study(name, storage, overrides=overrides), trial, prefer)
    if merge and choice.variant.spec.train.method == "full":
        raise InputError("This study tuned every weight, so there is nothing to merge. Leave out --merge.")
    if push_to_hub:
        return _export_and_push(choice, folder, merge=merge, overrides=overrides, name=push_to_hub, public=public)
    _refuse_used(folder)
    written = _write_whole(choice, folder, name=folder.name, merge=merge, overrides=overrides)
    return _result(choice, folder, written) | {"pushed_to": None}


def _choose(study: Study, number: int | None, prefer: str | None) -> Choice:
    """Chooses trial `number`, or else the winner if it is no worse than the untuned model."""
    if not study.spec.kind.keeps_weights:
        raise InputError(
            "This study ran your own script, so there is nothing to export. sweeper best shows its folder."
        )
    winner = study.snapshot().winner  # There is none if every trial is past a limit.
    if number is None or (winner is not None and number == winner.number):
        trial = study.best(prefer)
    else:
        trial = study.trial(number)
    return choose(study.store, trial, is_named=number is not None)


def _export_and_push(
    choice: Choice, folder: Path, *, merge: bool, overrides: Overrides, name: str, public: bool
) -> dict[str, Any]:
    """Writes the folder and uploads it. If only the upload failed last time, the folder is not written again."""
    marker = folder / _UNSENT_FILE
    asked = [choice.store.uid, choice.trial.number, merge, name]
    unsent = _unsent(marker, asked)
    if unsent is None:
        _refuse_used(folder)
    repository = hub.open_repository(name, public)  # before any work: it may be refused
    if unsent is None:
        written = _write_whole(choice, folder, name=repository, merge=merge, overrides=overrides)
        result = _result(choice, folder, written)
        unsent = _Unsent(asked=asked, result=result, files=written.shared_files, card=written.shared_card)
        marker.write_text(json.dumps(dataclasses.asdict(unsent)), encoding="utf-8")
    hub.upload(repository, public, folder, unsent.files, unsent.card)
    marker.unlink()
    return unsent.result | {"pushed_to": repository}


def _unsent(marker: Path, asked: list[Any]) -> _Unsent | None:
    if not marker.is_file():
        return None
    stored = json.loads(marker.read_bytes())
    if stored["asked"] != asked:
        return None
    return _Unsent(**stored)


def _refuse_used(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. Name a new one.")


def _write_whole(choice: Choice, folder: Path, *, name: str, merge: bool, overrides: Overrides) -> Written:
    """Writes into a hidden folder beside `folder`, and moves the files over once all are there."""
    partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}")
    partial.mkdir(parents=True)
    try:
        written = write_folder(choice, partial, name=name, merge=merge, overrides=overrides)
        _refuse_used(folder)  # another export may have filled it meanwhile
        if folder.exists():  # it may be a mount, or someone's working directory
            for path in partial.iterdir():
                shutil.move(path, folder)
        else:
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return written


def _result(choice: Choice, folder: Path, written: Written) -> dict[str, Any]:
    metric = choice.variant.spec.sweep.metric
    result = {
        "folder": str(folder),
        "trial": choice.trial.number,
        "eval_loss": choice.scored.scores["eval_loss"],
        "merged_eval_loss": None,
        "metric": metric,
        "value": choice.scored.scores[metric],
        "merged_value": None,
        "merged_into": None,
        "merged_dtype": None,
        "notes": written.notes,
        "samples": _samples(choice, written),
    }
    if merged := written.merged:
        result["merged_eval_loss"] = merged.scores["eval_loss"]
        result["merged_value"] = merged.scores[metric]
        result["merged_into"] = merged.base
        result["merged_dtype"] = merged.dtype
    return result


def _samples(choice: Choice, written: Written) -> list[dict[str, Any]]:
    """Returns the first few answers of the weights that were written."""
    answers = choice.scored.examples.answers
    if written.merged:
        answers = written.merged.answers
    with choice.store.read() as reader:
        questions = reader.questions(choice.variant.key)[:SHOWN_ANSWERS]
    return [
        {"prompt": question.prompt, "reference": question.reference, "output": answer}
        for question, answer in zip(questions, answers, strict=False)
    ]
