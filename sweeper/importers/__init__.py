"""Converts other tools' configs into specs, for `init --from`.

An importer is a module like `trl`, with a line in `IMPORTERS`. Its `convert` reads a `Config` and fills in a `Draft`,
mostly through the steps in `shared/`. `spec/loading/other_tools.py` tells from a file's keys whose config it is.
"""

from collections.abc import Callable
from dataclasses import dataclass

from sweeper.errors import InputError
from sweeper.importers import axolotl, handbook, llama_factory, trl, wandb
from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.spec.loading import other_tools


@dataclass(frozen=True)
class Importer:
    tool: str
    convert: Callable[[Draft, Config], None]
    usual_keys: str  # by which a user knows the tool's configs
    takes_objective: bool = False  # Its configs do not say what they train, so --objective may.
    runs_script: bool = False  # Its configs have a search and a script, and no model or data.


IMPORTERS = (
    Importer(other_tools.AXOLOTL, axolotl.convert, "base_model and datasets"),
    Importer(other_tools.LLAMA_FACTORY, llama_factory.convert, "model_name_or_path and dataset"),
    Importer(other_tools.TRL, trl.convert, "model_name_or_path and dataset_name", takes_objective=True),
    Importer(other_tools.HANDBOOK, handbook.convert, "dataset_mixture or dataset_mixer", takes_objective=True),
    Importer(other_tools.WANDB, wandb.convert, "method and parameters", runs_script=True),
)


def importer_for(config: Config) -> Importer:
    """Returns the importer that reads this config."""
    file = config.document.name
    importer = _importer_named(other_tools.tool_of(config.values))
    if importer is None:
        *others, last = [f"{known.tool} (with {known.usual_keys})" for known in IMPORTERS]
        raise InputError(
            f"{file} is not a config for {', '.join(others)} or {last}. A sweeper spec runs as it is: sweeper run SPEC"
        )
    return importer


def _importer_named(tool: str | None) -> Importer | None:
    for importer in IMPORTERS:
        if importer.tool == tool:
            return importer
    return None
