"""Converts other tools' configs into specs, for `init --from`.

An importer is a module like `trl`, with a line in `IMPORTERS`. Its `convert` reads a `Config` and fills in a `Draft`,
mostly through the steps in `shared/`. `spec/loading/other_tools.py` tells from a file's keys whose config it is.
"""

from collections.abc import Callable
from dataclasses import dataclass

from sweeper.errors import InputError
from sweeper.importers import axolotl, llama_factory, trl
from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.spec.loading import other_tools


@dataclass(frozen=True)
class Importer:
    tool: str
    convert: Callable[[Draft, Config], None]
    usual_keys: str  # by which a user knows the tool's configs
    takes_objective: bool = False  # Its configs do not say what they train, so --objective may.


IMPORTERS = (
    Importer(other_tools.AXOLOTL, axolotl.convert, "base_model and datasets"),
    Importer(other_tools.LLAMA_FACTORY, llama_factory.convert, "model_name_or_path and dataset"),
    Importer(other_tools.TRL, trl.convert, "model_name_or_path and dataset_name", takes_objective=True),
)


def importer_for(config: Config, objective: str | None) -> Importer:
    """Returns the importer that reads this config. `objective` is the value of --objective."""
    file = config.document.name
    importer = _importer_named(other_tools.tool_of(config.values))
    if importer is None:
        *others, last = [f"{known.tool} (with {known.usual_keys})" for known in IMPORTERS]
        raise InputError(
            f"{file} is not a config for {', '.join(others)} or {last}. A sweeper spec runs as it is: sweeper run SPEC"
        )
    if objective and not importer.takes_objective:
        takers = " and ".join(f"{known.tool}'s" for known in IMPORTERS if known.takes_objective)
        raise InputError(
            f"{file} is for {importer.tool}, and says what it trains. --objective is for {takers} configs."
        )
    return importer


def _importer_named(tool: str | None) -> Importer | None:
    for importer in IMPORTERS:
        if importer.tool == tool:
            return importer
    return None
