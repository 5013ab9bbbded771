"""`init --from`: a spec around another tool's config."""

import functools
import tempfile
from pathlib import Path
from typing import Any

from sweeper.api.data import prepare_data
from sweeper.api.init.machine import GPU_BUDGET, gpus_here
from sweeper.api.init.writing import SPEC_FILE, refuse_to_overwrite, study_name, text_of, write_spec
from sweeper.errors import InputError
from sweeper.importers import importer_for
from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.importers.local_data import LocalData
from sweeper.importers.search_space import search_around
from sweeper.importers.spec_text import report_lines, spec_text
from sweeper.spec.loading import load_with_folder
from sweeper.wording import Say


def write_converted(
    folder: Path, file: Path, gpus: int | None = None, objective: str | None = None, say: Say = print
) -> list[Path]:
    """Writes a spec whose first trial is another tool's config, with a search around it.

    `gpus` is how many the config ran on, and `objective` the trainer that a TRL config is for.
    """
    config = Config.read(file)
    importer = importer_for(config, objective)
    refuse_to_overwrite(folder / SPEC_FILE)
    gpu_count, how_known = _gpus_of_config(gpus)
    data = LocalData(example_lengths=functools.partial(_example_lengths, say=say))
    draft = Draft(gpus=gpu_count, requested_objective=objective, data=data)
    importer.convert(draft, config)
    draft.assumed.insert(0, f"batch_size was {draft.batch_size}: {draft.remarks['train.batch_size']}, {how_known}")
    draft.set("study", study_name(file))
    search_around(draft, budget=GPU_BUDGET)
    try:
        load_with_folder(draft.nested(), inputs=False)
    except InputError as error:
        raise InputError(f"{file} has settings that cannot work together here.\n{error}") from None
    report = report_lines(draft, headline=f"The first trial is {file}, a config for {importer.tool}.")
    comment = text_of([f"# {line}" for line in report])
    written = write_spec(folder, comment + spec_text(draft, folder), draft.files)
    for line in report:
        say(line)
    return written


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
