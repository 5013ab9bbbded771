"""`eval`: finished models, side by side on rows that came later. It changes no study."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sweeper import launchers
from sweeper.api.export import wanted_trial
from sweeper.api.study import Study, open_study
from sweeper.driver import signals
from sweeper.errors import InputError, RunError
from sweeper.evaluating import answers_file, evaluation, rows, running, targets
from sweeper.evaluating.targets import Target
from sweeper.exporting import record
from sweeper.exporting.choice import choose
from sweeper.exporting.gguf.programs import LlamaCpp
from sweeper.session.inputs import quiet_libraries
from sweeper.session.stored_spec import workdir_of
from sweeper.spec.loading import Overrides, SpecSource
from sweeper.store.database import Database, choose_url
from sweeper.store.studies import find_study
from sweeper.tracking.terminal import Screen

Named = SpecSource | Study  # also `STUDY:N`, or an export's folder


def evaluate(
    *names: Named | Sequence[Named],
    data: Any,
    output: str | os.PathLike[str] | None = None,
    llama_cpp: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    storage: str | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Scores each target, and the first one's untuned model, on `data`: a source as in a spec, or rows in memory.

    A target is a study, which stands for its winner, `STUDY:N`, or an export's folder.
    """
    with Screen(None if quiet else sys.stdout) as screen, _scratch_folder() as scratch, quiet_libraries():
        source = rows.source_of(data, scratch)
        output_file = answers_file.checked(output, source) if output else None
        wanted = [_target(name, storage, overrides) for name in _listed(names)]
        evaluation.refuse_unlike(wanted)
        programs = LlamaCpp.find(llama_cpp) if any(target.is_gguf for target in wanted) else None
        slot = running.all_devices(wanted[0].spec, screen.say)
        read = rows.read(wanted, source, scratch)
        metrics, notes = evaluation.answer_metrics(read)
        evaluation.fetch_base_weights(wanted)

        with_answers = bool(metrics or output)
        runner = running.Runner(
            slot=slot, scratch=scratch, llama_cpp=programs, with_answers=with_answers, say=screen.say
        )
        results = evaluation.score(read, metrics, runner, output_file)
        return evaluation.summary(read, results, notes=read.notes + notes)


def _listed(names: Sequence[Any]) -> list[Named]:
    """Returns the targets, which may have been given as one list."""
    if len(names) == 1 and isinstance(names[0], list | tuple):
        names = names[0]
    if not names:
        raise InputError("Name a study, a trial as STUDY:N, or an export's folder.")
    return list(names)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yields a folder for the tokens and the logs. It stays after a failure whose message names a log in it."""
    place = Path.cwd() if launchers.this_job() else None  # a cluster's nodes do not share their temporary folders
    folder = Path(tempfile.mkdtemp(prefix=".sweeper-eval-", dir=place))
    is_needed = False
    try:
        with signals.raised():
            yield folder
    except RunError as error:
        is_needed = str(folder) in str(error)
        raise
    finally:
        if not is_needed:
            shutil.rmtree(folder, ignore_errors=True)


def _target(named: Named, storage: str | None, overrides: Overrides) -> Target:
    if isinstance(named, Study | Mapping):
        return _of_study(named, number=None, name=None, storage=storage, overrides=overrides)
    name = os.fspath(named)
    folder = Path(name).expanduser()
    if folder.is_dir() and _is_meant_as_folder(named, folder, storage):
        return targets.of_export(name, folder.absolute(), overrides)
    if of_trial := re.fullmatch(r"(.+):(\d+)", name):
        return _of_study(of_trial[1], int(of_trial[2]), name, storage, overrides)
    if os.sep in name and not folder.exists():
        raise InputError(f"{name} does not exist. A target is a study, its spec file, STUDY:N, or an export's folder.")
    return _of_study(name, None, name, storage, overrides)


def _is_meant_as_folder(named: str | os.PathLike[str], folder: Path, storage: str | None) -> bool:
    """Tells whether the name of a folder stands for it, since a study may have the same."""
    if not isinstance(named, str) or find_study(Database(choose_url(storage)), named) is None:
        return True
    if (folder / record.FILE).is_file():
        raise InputError(
            f"{named} is both a study and an export's folder. Write ./{named} for the folder, and for the study, its "
            f"spec file or {named}:N."
        )
    return False


def _of_study(named: Named, number: int | None, name: str | None, storage: str | None, overrides: Overrides) -> Target:
    study = open_study(named, storage, overrides=overrides)
    choice = choose(study.store, wanted_trial(study, number, prefer=None), is_named=True)
    return targets.of_trial(name or study.name, choice, workdir_of(study.record(), named), overrides)
