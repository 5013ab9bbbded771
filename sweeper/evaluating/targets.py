"""Describes a model to be scored, whether it is a study's trial or an export's folder."""

from dataclasses import dataclass
from pathlib import Path

from sweeper.errors import InputError
from sweeper.exporting.choice import Choice, check_weights
from sweeper.exporting.record import ExportRecord, TrainingFacts
from sweeper.models import adapters, model_files
from sweeper.models.model_files import ModelFiles
from sweeper.session.stored_spec import stored_variant_spec
from sweeper.spec.loading import Overrides, as_written, load_with_folder
from sweeper.spec.settings import Spec


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    spec: Spec  # its variant's
    workdir: Path  # where its scorers are
    base: ModelFiles
    training: TrainingFacts
    weights: Path  # a folder, or a GGUF file
    merged_dtype: str | None = None  # if the weights are a merged model's
    # Where the study went on from an adapter: that adapter, and the tokenizer that came with it.
    earlier_adapter: Path | None = None
    tokenizer: Path | None = None

    @property
    def is_gguf(self) -> bool:
        return self.weights.is_file()


def of_trial(name: str, choice: Choice, workdir: Path, overrides: Overrides) -> Target:
    tokens = choice.tokens
    if not tokens.is_whole():
        raise InputError(
            f"The tokens of {name} are missing or damaged, so it is not known which rows it was trained on. "
            f"To make them again: sweeper resume {choice.store.argument}"
        )
    spec = stored_variant_spec(choice.variant, overrides)
    is_chained = spec.built_in()[0].adapter is not None
    return Target(
        name=name,
        spec=spec,
        workdir=workdir,
        base=_base(name, spec, choice.variant.model_commit),
        training=TrainingFacts.of(tokens),
        weights=choice.weights,
        earlier_adapter=tokens.adapter if is_chained else None,
        tokenizer=tokens.tokenizer if is_chained else None,
    )


def of_export(name: str, folder: Path, overrides: Overrides) -> Target:
    record = ExportRecord.read(folder)
    spec = Spec.model_validate(record.settings)
    if overrides:
        spec, _ = load_with_folder(as_written(spec), overrides, inputs=False)
    earlier_adapter = _earlier_adapter(name, spec, record.training.adapter)
    workdir = Path(record.workdir)
    return Target(
        name=name,
        spec=spec.with_settings({"resources.devices": spec.resources.devices if overrides else "auto"}),
        workdir=workdir if workdir.is_dir() else Path.cwd(),
        base=_base(name, spec, record.model_commit),
        training=record.training,
        weights=_weights_in(folder, record),
        merged_dtype=record.dtype,
        earlier_adapter=earlier_adapter,
        tokenizer=earlier_adapter,
    )


def _weights_in(folder: Path, record: ExportRecord) -> Path:
    if record.form != "gguf":
        check_weights(folder, "Export the model again.")
        return folder
    files = list(folder.glob("*.gguf"))
    if len(files) != 1:
        raise InputError(f"{folder} was exported with one GGUF file, and now has {len(files)}.")
    return files[0]


def _base(name: str, spec: Spec, commit: str | None) -> ModelFiles:
    model, _ = spec.built_in()
    fix = "Put it back as it was, or name its new place: --set model.name=FOLDER"
    try:
        base = model_files.locate(model, commit)
    except InputError as error:
        raise InputError(f"{name} needs its base model. {error}\n  {fix}") from None
    if base.commit != commit:
        raise InputError(f"{model.name} is not the model that {name} was trained from, or has changed since.\n  {fix}")
    return base


def _earlier_adapter(name: str, spec: Spec, digest: str | None) -> Path | None:
    adapter = spec.built_in()[0].adapter
    if adapter is None:
        return None
    if not adapter.startswith("/") or Path(adapter).is_dir():
        folder = adapters.locate(adapter)
        if adapters.digest(folder) == digest:
            return folder
    raise InputError(
        f"{name} went on from the adapter {adapter}, which is gone or has changed.\n"
        "  Name its new place with --set model.adapter=FOLDER, or name the study, which keeps a copy."
    )
