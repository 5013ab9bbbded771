"""`init --from`: a spec around another tool's config."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from sweeper.api.data import prepare_data
from sweeper.api.init.machine import GPU_BUDGET, gpus_here
from sweeper.api.init.writing import SPEC_FILE, refuse_to_overwrite, study_name, text_of, write_spec
from sweeper.errors import InputError
from sweeper.importers import IMPORTERS, Importer, importer_for
from sweeper.importers.config import Config, is_here
from sweeper.importers.draft import Draft, GivenData
from sweeper.importers.local_data import LocalData, Source
from sweeper.importers.search_space import search_around
from sweeper.importers.shared.sources import is_hub_id
from sweeper.importers.spec_text import report_lines, spec_text
from sweeper.importers.trl_objective import TRAINERS
from sweeper.spec.loading import load_with_folder
from sweeper.wording import Say


def write_converted(
    folder: Path,
    file: Path,
    gpus: int | None = None,
    objective: str | None = None,
    say: Say = print,
    *,
    data: str | None = None,
    columns: dict[str, str] | None = None,
) -> list[Path]:
    """Writes a spec whose first trial is another tool's config, with a search around it, or one for a W&B sweep.

    `gpus` is how many the config ran on, and `objective` the trainer that a TRL config is for. `data`, with the
    column of each role in `columns`, replaces the config's data.
    """
    config = Config.read(file)
    importer = importer_for(config)
    _refuse_options(file, importer, gpus, data, objective)
    _refuse_to_overwrite_spec(folder, file)
    gpu_count, how_known = _gpus_of_config(gpus)
    draft = Draft(
        gpus=gpu_count,
        requested_objective=objective,
        given_data=GivenData(_source(data), columns or {}) if data else None,
        folder=folder,
        data=LocalData(example_lengths=functools.partial(_example_lengths, say=say)),
    )
    importer.convert(draft, config)
    if importer.runs_script:
        headline = f"This runs the sweep of {file}, a config for {importer.tool}."
    else:
        headline = f"The first trial is {file}, a config for {importer.tool}."
        draft.assumed.insert(0, f"batch_size was {draft.batch_size}: {draft.remarks['train.batch_size']}, {how_known}")
        search_around(draft, budget=GPU_BUDGET)
    draft.set("study", _study(draft, file))
    _check(draft, file)
    report = report_lines(draft, headline)
    comment = text_of([f"# {line}" for line in report])
    written = write_spec(folder, comment + spec_text(draft), draft.files)
    for line in report:
        say(line)
    return written


def _refuse_options(file: Path, importer: Importer, gpus: int | None, data: str | None, objective: str | None) -> None:
    """Raises for an option that this config's conversion would ignore."""
    for option, value in {"--gpus": gpus, "--objective": objective, "--data": data}.items():
        if value and importer.runs_script:
            raise InputError(f"{file} sweeps a script, which has its own data and training. Leave {option} out.")
    if objective and objective not in TRAINERS:
        raise InputError(
            f"--from converts configs for {', '.join(TRAINERS)}, and none for {objective}. "
            f"Write: sweeper init --model MODEL --data FILE --objective {objective}"
        )
    if objective and not importer.takes_objective:
        takers = " and ".join(f"{known.tool}'s" for known in IMPORTERS if known.takes_objective)
        raise InputError(
            f"{file} is for {importer.tool}, and says what it trains. --objective is for {takers} configs."
        )


def _refuse_to_overwrite_spec(folder: Path, file: Path) -> None:
    spec = folder / SPEC_FILE
    if spec.exists() and spec.samefile(file):
        raise InputError(f"{file} has the name of the spec that init writes. Rename it, and give that name to --from.")
    refuse_to_overwrite(spec)


def _source(data: str) -> Source:
    """Returns the value of --data as a source."""
    path = os.path.abspath(data)  # noqa: PTH100 (Path's keeps any ..)
    if is_here(path):
        return path
    if "/" in data and is_hub_id(data):
        return {"hub": data}
    raise InputError(f"--data {data}: there is no such file or folder. For a Hub dataset, write OWNER/NAME.")


def _study(draft: Draft, file: Path) -> str:
    """Returns a folder's name for the study, from the config's own name for it or else from the file's."""
    if name := draft.settings.get("study"):
        return study_name(Path(name.replace("/", " ") + ".yaml"))
    return study_name(file)


def _check(draft: Draft, file: Path) -> None:
    """Raises if the spec would not load, or could not read the rows of --data."""
    try:
        spec, _ = load_with_folder(draft.nested(), inputs=False)
    except InputError as error:
        raise InputError(f"{file} has settings that cannot work together here.\n{error}") from None
    if draft.given_data is None:
        return
    try:
        draft.data.check_first_row(draft.given_data.source, spec.built_in()[1], spec.train.task)
    except InputError as error:
        hint = "Name its columns with --columns ROLE=COLUMN,..., or give other data."
        raise InputError(f"{file} trains {draft.objective}, which cannot read --data. {hint}\n{error}") from None


def _gpus_of_config(given: int | None) -> tuple[int, str]:
    """Returns how many GPUs a config is taken to have run on, and the end of a sentence that says why."""
    if given:
        return given, "as --gpus says."
    hint = "If it ran on another number, give --gpus N."
    if visible := gpus_here():
        return len(visible), f"as on this machine. {hint}"
    return 1, f"since none is visible here. {hint}"


def _example_lengths(spec: dict[str, Any], say: Say) -> list[int]:
    """Tokenises the data as the study will. This fetches the tokenizer and any Hub dataset, but no weights."""
    say("Tokenising the data, to count the examples in a packed step.")
    with tempfile.TemporaryDirectory() as scratch:
        prepared = prepare_data(spec | {"output_dir": scratch})
        return list(prepared.split("train").lengths.tolist())
