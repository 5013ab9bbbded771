"""Fills an export's folder: the base model's own files, with only what training has changed."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeper.errors import InputError
from sweeper.exporting import adapter, base_files, generation, merging, tokenizer
from sweeper.exporting.choice import Choice
from sweeper.exporting.prompting import read_prompting
from sweeper.exporting.recipe import final_spec
from sweeper.models import whole_model
from sweeper.models.model_files import ModelFiles
from sweeper.results.card import Card, Merged, model_card, shared_card
from sweeper.results.snippet import Usage
from sweeper.results.verdict import verdict_on
from sweeper.session.inputs import quiet_libraries
from sweeper.spec.loading import Overrides

SPEC_FILE = "sweep.yaml"


@dataclass(frozen=True)
class Written:
    merged: Merged | None
    notes: list[str]  # what was done unasked, and why
    shared_files: list[str]  # those that may be uploaded
    shared_card: str  # it quotes nothing of the rows


def write_folder(choice: Choice, folder: Path, merge: bool, overrides: Overrides, name: str) -> Written:
    """`name` is what the card's code calls the folder."""
    variant = choice.variant
    notes = []
    base = base_files.locate(variant, overrides)
    is_adapter = variant.spec.train.method == "lora" and not merge
    if is_adapter and (reason := adapter.reason_to_merge(choice.weights, base)):
        notes.append(f"The adapter was merged, since {reason}.")
        is_adapter = False

    merged = None
    if is_adapter:
        adapter.write(choice.weights, folder, variant.spec.built_in()[0].name)
    else:
        merged = _write_whole_model(choice, base, folder, overrides)
    if merged and merged.widened_because:
        notes.append(f"The weights are in fp32, since {merged.widened_because}. Serve them in fp32.")

    with quiet_libraries():
        usage = _write_side_files(choice, base, folder, name, is_adapter)
    verdict = _verdict(choice) if choice.is_winner else None
    card = Card(variant, choice.trial, choice.scored.scores, verdict, merged, usage)
    (folder / "README.md").write_text(model_card(card), encoding="utf-8")
    shared = [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]
    (folder / SPEC_FILE).write_text(final_spec(variant, choice.trial), encoding="utf-8")  # it names local files
    return Written(merged, notes, shared, shared_card(card))


def _verdict(choice: Choice) -> dict[str, Any]:
    with choice.store.read() as reader:
        trials = reader.trials()
        return verdict_on(reader, trials, trials[choice.trial.number])


def _write_whole_model(choice: Choice, base: ModelFiles | None, folder: Path, overrides: Overrides) -> Merged | None:
    spec = choice.variant.spec
    if base is None:
        raise InputError(
            f"An export is built from its base model's files, and {spec.built_in()[0].name} is out of reach or has "
            "changed since the study began.\n  Put it back as it was, or name its new place: --set model.name=FOLDER\n"
            f"  The trial's own weights are in {choice.weights}."
        )
    base_files.copy_model_files(base.path, folder)
    if spec.train.method == "lora":
        return merging.merge(choice, folder, overrides)
    for file in [choice.weights / "config.json", *choice.weights.glob("model*.safetensors*")]:
        shutil.copyfile(file, folder / file.name)  # without its mode, so that the user's umask holds
    whole_model.restore_base_form(folder, base.path, spec.train.task.has_head)
    return None


def _write_side_files(choice: Choice, base: ModelFiles | None, folder: Path, name: str, is_adapter: bool) -> Usage:
    model, data = choice.variant.spec.built_in()
    prompting = read_prompting(choice.variant, choice.weights, base)
    stop_tokens = []
    if not prompting.head:
        stop_tokens = generation.write_stop_tokens(folder, prompting, base)
    has_new_template = tokenizer.write(folder, prompting, base, model)
    return Usage(
        folder=name,
        is_adapter=is_adapter,
        encoder_decoder=prompting.encoder_decoder,
        row_format=prompting.row_format,
        stop_tokens=stop_tokens,
        messages=prompting.chat.get("messages"),
        opening=prompting.opening(data.add_special_tokens is not False),
        config=base.config if base else {},
        head=prompting.head,
        max_new_tokens=prompting.max_new_tokens,
        systems_vary=bool(prompting.chat.get("systems_vary")),
        has_tools=bool(prompting.chat.get("has_tools")),
        has_new_template=has_new_template,
    )
