"""Fills an export's folder: the model in its format, then its card, its recipe and its record."""

from dataclasses import dataclass, replace

from sweeper.exporting.card import Card, model_card, shared_card
from sweeper.exporting.choice import Choice
from sweeper.exporting.formats import FORMATS, adapter
from sweeper.exporting.interface import Exported, Request
from sweeper.exporting.recipe import final_spec
from sweeper.exporting.record import ExportRecord, TrainingFacts
from sweeper.results.judging import verdict_on
from sweeper.results.verdict import Verdict

SPEC_FILE = "sweep.yaml"


@dataclass(frozen=True)
class Written:
    exported: Exported  # its notes say what was done unasked, and why
    shared_files: list[str]  # those that may be uploaded
    shared_card: str  # it quotes nothing of the rows


def write_folder(request: Request) -> Written:
    choice = request.choice
    folder = request.folder
    form, notes = _choose_format(request)
    exported = FORMATS[form](request)
    merged = exported.merged
    if merged and merged.widened_because and not exported.served:
        notes.append(f"The weights are in fp32, since {merged.widened_because}. Serve them in fp32.")

    card = Card(choice, _verdict(choice), exported)
    (folder / "README.md").write_text(model_card(card), encoding="utf-8")
    shared_files = [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]
    # These two name local files, so they are not among those that are shared.
    (folder / SPEC_FILE).write_text(final_spec(choice.variant, choice.trial), encoding="utf-8")
    if choice.tokens.summary_file.exists():
        _record(choice, form, exported).write(folder)
    return Written(replace(exported, notes=notes + exported.notes), shared_files, shared_card(card))


def _choose_format(request: Request) -> tuple[str, list[str]]:
    """Returns a key of `FORMATS`, with a note if that is not the format that was asked for."""
    if request.options.llama_cpp:
        return "gguf", []
    if request.choice.variant.spec.train.method == "full":
        return "full", []
    if request.options.merge:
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


def _record(choice: Choice, form: str, exported: Exported) -> ExportRecord:
    variant = choice.variant
    return ExportRecord(
        form=form,
        dtype=exported.merged.dtype if exported.merged else None,
        settings=variant.spec.model_dump(mode="json"),
        workdir=variant.study.workdir,
        model_commit=variant.model_commit,
        training=TrainingFacts.of(choice.tokens),
    )
