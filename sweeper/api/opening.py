"""Gets a study ready to run: checks everything that can be checked, then creates or continues it."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from sweeper import launchers
from sweeper.api import cluster, correcting
from sweeper.data import continuing, models
from sweeper.data.prepare import Prepared, prepare, warnings_of
from sweeper.driver.errands import model_shape
from sweeper.driver.requests import Setup
from sweeper.errors import InputError
from sweeper.launchers import devices
from sweeper.protocol.folders import StudyFolder
from sweeper.spec import identity
from sweeper.spec.settings import Spec, target_patterns
from sweeper.spec.space import Range
from sweeper.store.database import Database
from sweeper.store.records import StudyRecord
from sweeper.store.studies import StudyStore, create_study, find_study, mark_folder, owner_of

Say = Callable[[str], None]
# To submit leaves whatever depends on the devices for the machine that it runs on. To merge needs any device.
Purpose = Literal["train", "submit", "merge"]


@dataclass(frozen=True)
class Ready:
    setup: Setup
    commit: str | None = None
    digest: str | None = None


def open_for_run(
    spec: Spec,
    workdir: Path,
    database: Database,
    trials: int | None,
    say: Say,
    trust_data: bool = False,
    purpose: Purpose = "train",
    remembered: Callable[[Spec], Spec] = lambda spec: spec,
) -> tuple[StudyStore, Setup]:
    """`remembered` gives the spec to store, where some of `spec` is for this run alone."""
    cluster.forget_ended_jobs(database)
    database.refuse_if_held()
    store, stored = find_study(database, spec.study), None
    if store is not None:
        with store.read() as reader:
            stored = reader.study
        if owner_of(StudyFolder(spec.folder)) != stored.uid:  # a study stays in its folder, unless that was moved
            spec = spec.model_copy(update={"output_dir": stored.settings["output_dir"]})
    else:
        _check_folder_is_free(spec, database)
    say(f"{'Continuing' if stored else 'New study'} {spec.study} in {spec.folder} (store: {database.shown})")
    corrected: list[str] = []
    try:
        ready = set_up(spec, workdir, stored, say, trust_data, purpose)
    except _Changed as refusal:
        assert store is not None
        with store.read() as reader:
            if not correcting.may_correct(reader, spec):
                raise
        ready, corrected = set_up(spec, workdir, None, say, False, purpose), refusal.names
    setup, spec = ready.setup, ready.setup.spec
    lasting, facts = remembered(spec), identity.identity_of(spec, ready.commit, ready.digest)
    settings = lasting.model_dump(mode="json")
    if store is None:
        new = StudyRecord(
            spec.study, uuid.uuid4().hex, settings, str(workdir), spec.sweep.trials, facts, time.time(), ready.commit
        )
        store = create_study(database, new)
    with store.change() as change:
        study = change.study
        if corrected and correcting.may_correct(change, spec):
            study.identity, study.model_commit = facts, ready.commit
        _refuse_changes(study, spec, ready.commit, ready.digest)
        if trials is not None or study.spec.sweep.trials != lasting.sweep.trials:  # else an earlier --trials holds
            study.trials = trials or lasting.sweep.trials
        is_new_space = study.spec.search != lasting.search
        study.settings, study.workdir, study.identity = settings, str(workdir), facts | study.identity
        study.data = setup.data_path.name if setup.data_path else None
        if corrected:
            say(correcting.start_again(change, corrected))
        change.save_space()
        mark_folder(study)
        count = change.count()
    if spec.search and study.target < study.trials:
        say(f"The search space has only {study.target - study.spare} points, so {study.target} trials will run in all.")
    elif is_new_space and count >= study.trials:
        say(f"The search space has changed, but the study has all its trials. To try it, add --trials {count + 8}.")
    return store, setup


def set_up(
    spec: Spec,
    workdir: Path,
    stored: StudyRecord | None,
    say: Say,
    trust_data: bool,
    purpose: Purpose = "train",
) -> Ready:
    """Finds the devices, the model and the tokens. With `trust_data`, the study's own tokens are used as they are."""
    slots, idle = ([], []) if purpose == "submit" else launchers.find_slots(spec)
    for line in idle:
        say(line)
    if spec.model is None:
        if stored is not None:
            _refuse_changes(stored, spec, None, None)
        return Ready(Setup(spec, workdir, slots))
    if purpose == "train":
        _check_machine(spec, slots)
    with quiet_libraries():
        files = locate_model(spec, stored)
        check_targets(spec, stored, files)
        if purpose == "train":
            spec = with_dtype(spec, stored, slots, files)
            if spec.built_in()[0].dtype == "bf16" and not devices.has_bf16(slots):
                say("This CPU has no bf16 instructions: model.dtype fp32 would be many times faster.")
        elif stored and spec.built_in()[0].dtype == "auto":
            settled = spec.built_in()[0].model_copy(update={"dtype": stored.identity.get("model.dtype", "auto")})
            spec = spec.model_copy(update={"model": settled})
        if stored is not None:
            _refuse_changes(stored, spec, files.commit, stored.identity.get("the data's content"))
        prepared = tokens_of(spec, files, stored, say, trust_data)
        summary = prepared.summary()
        if stored is not None:
            _refuse_changes(stored, spec, files.commit, summary["digest"])
        say(f"Data: {summary['train']['examples']:,} training and {summary['eval']['examples']:,} eval examples.")
        for line in warnings_of(summary):
            say(line)
        models.fetch_weights(spec.built_in()[0], files)
    longest = max(summary[split]["longest"] for split in ("train", "eval"))
    setup = Setup(spec, workdir, slots, files.path, prepared.path, longest, files.hidden_size)
    return Ready(setup, files.commit, summary["digest"])


def tokens_of(
    spec: Spec, files: models.ModelFiles, stored: StudyRecord | None, say: Say, trust_data: bool = False
) -> Prepared:
    own = Prepared(StudyFolder(spec.folder).data / stored.data) if stored and stored.data else None
    if stored is None or own is None or not own.is_whole():
        if own is not None:
            say(f"The tokens in {own.path} are missing or damaged, and are made again from the data.")
        return prepare(spec, files)
    if not trust_data:
        return continuing.tokens_for(spec, files, stored.spec, own, say)
    continuing.say_if_outdated(spec, files, own, say)
    return own


def locate_model(spec: Spec, stored: StudyRecord | None) -> models.ModelFiles:
    model, before = spec.built_in()[0], stored.spec.model if stored else None
    unchanged = stored and before and (before.name, before.revision) == (model.name, model.revision)
    return models.locate(model, stored.model_commit if stored and unchanged else None)


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    defaults = {"TRANSFORMERS_VERBOSITY": "error", "DATASETS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}
    if not os.isatty(2):
        defaults |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _check_folder_is_free(spec: Spec, database: Database) -> None:
    folder = StudyFolder(spec.folder)
    if folder.trials.exists() and find_study(database, spec.study) is None:
        raise InputError(
            f"{folder.path} holds the trials of a study that is not in {database.shown}. Pass the --storage that it "
            "was run with, or choose another name (--set study=NAME), or remove the folder."
        )


def _check_machine(spec: Spec, slots: list[devices.Slot]) -> None:
    strategy, on_gpus = spec.resources.strategy, bool(slots[0].gpus)
    if strategy == "fsdp" and not on_gpus and not os.environ.get("SWEEPER_TEST_CPU_FSDP"):
        raise InputError("strategy: fsdp needs GPUs; on the CPU it would silently be DDP. Use zero3 or ddp.")
    if strategy.startswith("zero") and find_spec("deepspeed") is None:
        raise InputError(f"strategy: {strategy} needs DeepSpeed. Install sweeper's deepspeed extra.")
    model = spec.built_in()[0]
    if model.attention == "flash_attention_2" and not (on_gpus and find_spec("flash_attn")):
        raise InputError("attention: flash_attention_2 needs a GPU and the flash-attn package. Use auto.")
    if model.dtype == "bf16" and on_gpus and not devices.has_bf16(slots):
        raise InputError(f"dtype: bf16 is not supported by the {slots[0].gpus[0].name}. Use fp16 or auto.")


def check_targets(spec: Spec, stored: StudyRecord | None, files: models.ModelFiles) -> None:
    """PEFT passes over a misspelt name as long as another one matches, and fails on a module that is no layer."""

    def patterns(spec: Spec) -> set[tuple[str, str]]:
        choices = spec.search.get("target_modules", [spec.train.target_modules])
        assert not isinstance(choices, Range)
        return {entry for choice in choices for entry in target_patterns(choice).items()}

    known = {*target_patterns("all-linear").items(), *(patterns(stored.spec) if stored else ())}
    if unchecked := sorted(patterns(spec) - known):
        shape = model_shape(files.path, spec.built_in()[0].trust_remote_code)
        layers = ", ".join(sorted({path.rpartition(".")[2] for path in shape["adaptable"]}))
        for name, pattern in unchecked:
            if not any(re.fullmatch(pattern, path) for path in shape["adaptable"]):
                raise InputError(f"target_modules: {name} matches no layer of this model. Its layers are: {layers}.")
            if block := next((path for path in shape["blocks"] if re.fullmatch(pattern, path)), None):
                raise InputError(f"target_modules: {name} also matches {block}, which takes no adapter. Use: {layers}.")


def with_dtype(spec: Spec, stored: StudyRecord | None, slots: list[devices.Slot], files: models.ModelFiles) -> Spec:
    model = spec.built_in()[0]
    overflows = files.config.get("model_type") in ("t5", "mt5", "umt5", "longt5")
    if model.dtype == "fp16" and overflows:
        raise InputError(f"{model.name} overflows in fp16. Set model.dtype to bf16, fp32 or auto.")
    if model.dtype == "fp16" and not slots[0].gpus:
        raise InputError("dtype: fp16 needs a GPU. Use bf16, fp32 or auto.")
    if model.dtype != "auto":
        return spec
    dtype = "bf16" if devices.has_bf16(slots) else "fp16" if slots[0].gpus and not overflows else "fp32"
    dtype = stored.identity.get("model.dtype", dtype) if stored else dtype
    return spec.model_copy(update={"model": model.model_copy(update={"dtype": dtype})})


class _Changed(InputError):
    def __init__(self, message: str, names: list[str]) -> None:
        super().__init__(message)
        self.names = names


def _refuse_changes(stored: StudyRecord, spec: Spec, commit: str | None, digest: str | None) -> None:
    changes = identity.differences(stored.identity, identity.identity_of(spec, commit, digest))
    if changes:
        lines = dict.fromkeys([*changes, *identity.section_differences(stored.spec, spec)])
        raise _Changed(
            f"This would change what defines the score of {stored.name}, so its trials could not be compared:\n  "
            + "\n  ".join(lines)
            + "\nChange it back, or start another study with --set study=NAME.",
            [change.partition(": ")[0] for change in changes],
        )
