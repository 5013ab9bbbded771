"""`run` and `resume`."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from sweeper.api.opening import open_for_run
from sweeper.api.relay import relaying
from sweeper.api.study import Study, is_spec, open_study
from sweeper.driver import disk
from sweeper.driver.loop import Driver
from sweeper.errors import InputError, Interrupted, RunError
from sweeper.spec.loading import SpecSource, load_with_folder
from sweeper.spec.settings import Spec
from sweeper.store.database import Database, choose_url
from sweeper.store.records import StudyRecord
from sweeper.tracking.terminal import Screen
from sweeper.tracking.wandb_link import WandbLink, is_disabled


def run(
    spec: SpecSource,
    *,
    overrides: Sequence[str] = (),
    storage: str | None = None,
    trials: int | None = None,
    quiet: bool = False,
) -> Study:
    """Starts or continues the study that a spec file or dict describes. `overrides` are as for `--set`."""
    loaded, workdir = load_with_folder(spec, overrides)
    database = Database(choose_url(storage, loaded.storage, loaded.output_dir))
    return _drive(loaded, workdir, database, trials, None if quiet else sys.stdout, trust_data=False)


def resume(
    study: SpecSource,
    *,
    overrides: Sequence[str] = (),
    storage: str | None = None,
    trials: int | None = None,
    quiet: bool = False,
) -> Study:
    """Continues a study from its stored spec. Neither the YAML file nor the data files are needed."""
    opened = open_study(study, storage=storage, overrides=overrides)
    record = opened.record()
    spec, same_data = stored_spec(record, None, overrides)
    stream = None if quiet else sys.stdout
    return _drive(spec, Path(record.workdir), opened.store.database, trials, stream, trust_data=same_data)


def stored_spec(record: StudyRecord, named_as: SpecSource | None, overrides: Sequence[str]) -> tuple[Spec, bool]:
    """The study's spec with `overrides`, and whether its tokens still serve. A spec file may add a `data.test`."""
    if record.parent is not None:
        raise InputError(f"{record.name} is a side study. Continue it with the command that began it: sweeper confirm")
    spec = stored = record.spec
    if overrides:
        spec = load_with_folder(as_written(stored), overrides, inputs=False)[0]
    if named_as is not None and is_spec(named_as) and spec.data:
        given = load_with_folder(named_as, overrides, inputs=False)[0].data
        if given and given.test not in (None, spec.data.test):
            spec = spec.model_copy(update={"data": spec.data.model_copy(update={"test": given.test})})
    shaping: Any = {"data": True, "model": {"pad_token", "chat_template", "chat_template_args"}}
    same_data = spec.model_dump(include=shaping) == stored.model_dump(include=shaping)
    return spec, same_data


def as_written(spec: Spec) -> dict[str, Any]:
    """The spec as a person would write it: without the defaults, which could clash with what is searched."""
    values = spec.model_dump(mode="json", exclude_defaults=True)
    values.get("resources", {}).pop("launch_config", None)  # already read into strategy and offload
    if spec.model is not None:
        train = values.get("train", {}) | {"learning_rate": spec.train.learning_rate}
        values["train"] = {name: value for name, value in train.items() if name not in spec.search}
    return values


def _drive(
    spec: Spec, workdir: Path, database: Database, trials: int | None, stream: IO[str] | None, trust_data: bool
) -> Study:
    if trials is not None and trials < 1:
        raise InputError(f"trials must be at least 1, not {trials}.")
    with Screen(stream) as screen, contextlib.ExitStack() as stack:
        store, setup = open_for_run(spec, workdir, database, trials, screen.say, trust_data)
        stack.enter_context(relaying(database))
        study, driver = Study(store), Driver(store, setup, screen)
        record, link, halt = driver.ledger.study, None, None
        with contextlib.suppress(OSError):  # a full disk is for the driver to report
            link = None if is_disabled(record) else WandbLink(database, record, screen.say)
        try:
            halt = driver.run()
            known = driver.ledger.trials.values()
            disk.remove([*disk.leftovers(record.folder, known), *disk.surplus_weights(record, known)])
        finally:
            screen.clear()
            if link is not None:
                link.close(patience=25, in_all=(2 if driver.at_once else 10) if halt and halt.signal_number else None)
        if halt is not None:
            message = f"{halt.reason}\nContinue with: sweeper resume {study.argument}"
            if halt.signal_number is not None:
                raise Interrupted(message, halt.signal_number)
            if halt.failed:
                raise RunError(message)
            screen.say(message)
        elif not any(trial.state == "complete" for trial in known):
            raise RunError(f"No trial completed. See why with: sweeper trials {study.argument}")
    return study
