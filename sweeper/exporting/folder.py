"""Fills an export's folder: the model in its format, then its card and its recipe."""

from dataclasses import dataclass
from pathlib import Path

from sweeper.exporting import base_files
from sweeper.exporting.card import Card, model_card, shared_card
from sweeper.exporting.choice import Choice
from sweeper.exporting.formats import FORMATS, adapter
from sweeper.exporting.formats.interface import Merged, Request
from sweeper.exporting.recipe import final_spec
from sweeper.results.judging import verdict_on
from sweeper.results.verdict import Verdict
from sweeper.spec.loading import Overrides

SPEC_FILE = "sweep.yaml"


@dataclass(frozen=True)
class Written:
    merged: Merged | None
    notes: list[str]  # what was done unasked, and why
    shared_files: list[str]  # those that may be uploaded
    shared_card: str  # it quotes nothing of the rows


def write_folder(choice: Choice, folder: Path, *, name: str, merge: bool, overrides: Overrides) -> Written:
    """Writes the chosen trial into an empty folder, which the card's code calls `name`."""
    variant = choice.variant
    base = base_files.locate(variant, overrides)
    request = Request(choice=choice, folder=folder, name=name, base=base, overrides=overrides)
    format_name, notes = _choose_format(request, merge)
    exported = FORMATS[format_name](request)
    merged = exported.merged
    if merged and merged.widened_because:
        notes.append(f"The weights are in fp32, since {merged.widened_because}. Serve them in fp32.")

    card = Card(variant, choice.trial, choice.scored.scores, _verdict(choice), exported)
    (folder / "README.md").write_text(model_card(card), encoding="utf-8")
    shared_files = [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]
    # The recipe names local files, so it is not among those that are shared.
    (folder / SPEC_FILE).write_text(final_spec(variant, choice.trial), encoding="utf-8")
    return Written(merged, notes, shared_files, shared_card(card))


def _choose_format(request: Request, merge: bool) -> tuple[str, list[str]]:
    """Returns a key of `FORMATS`, with a note if that is not the format that was asked for."""
    if request.choice.variant.spec.train.method == "full":
        return "full", []
    if merge:
        return "merged", []
    if reason := adapter.reason_to_merge(request.choice.weights, request.base):
        return "merged", [f"The adapter was merged, since {reason}."]
    return "adapter", []


def _verdict(choice: Choice) -> Verdict | None:
    if not choice.is_winner:
        return None
    with choice.store.read() as reader:
        trials = reader.trials()
        return verdict_on(reader, trials, trials[choice.trial.number])
