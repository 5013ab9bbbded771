"""Carries over a sweep's `command`, so that the script gets the arguments that W&B's agent would give it.

A spec's own `{name}` does that for numbers and text. For anything else, `wandb_command.py` is copied beside the spec.
"""

import os
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from sweeper.errors import suggest
from sweeper.importers.config import Config
from sweeper.importers.draft import Draft
from sweeper.importers.shared.sources import note_missing
from sweeper.importers.wandb import wandb_command
from sweeper.spec.loading.rules import PLACEHOLDER
from sweeper.spec.loading.wandb_space import Parameter

_LAUNCHER = "wandb_command.py"
_DEFAULT = ["${env}", "${interpreter}", "${program}", "${args}"]
_MACROS = (*_DEFAULT[:3], *wandb_command.PER_PARAMETER, *wandb_command.AS_JSON)
_FILLED_IN = re.compile(PLACEHOLDER.pattern + r"|\{\{[A-Za-z_][\w.-]*\}\}")  # what a spec's command would not keep


def carry_command(draft: Draft, config: Config, parameters: list[Parameter]) -> None:
    """The search space must be set first."""
    command = _with_program(draft, config)
    if reason := _why_command_needs_launcher(draft, command) or _why_values_need_launcher(draft, parameters):
        groups = dict.fromkeys(group for parameter in parameters for group in parameter.groups)
        launcher = ["python", _LAUNCHER, *(f"--nested={group}" for group in groups)]
        draft.files[_LAUNCHER] = (files(__package__) / _LAUNCHER).read_text(encoding="utf-8")
        draft.set("command", [*launcher, *map(_literal, command)])
        draft.assume(f"{_LAUNCHER} gives the script its arguments and its wandb.config as W&B's agent does: {reason}.")
    else:
        draft.set("command", _with_placeholders(command, parameters))
        draft.to_do.append("Take the hyperparameters from its arguments or from sweeper.params(), not wandb.config.")
    if draft.folder.resolve() != Path.cwd().resolve():
        draft.assume(f"The script starts in {draft.folder}, and so do the relative paths that it opens.")


def _with_program(draft: Draft, config: Config) -> list[str]:
    """Returns the command with only those macros left that depend on the trial or on its environment."""
    command = []
    for argument in _written_command(config):
        if argument == "${program}":
            command.append(_program(draft, config))
        elif argument == "${interpreter}":
            command.append("python")
        elif argument == "${env}":
            command.append("env")
        elif os.path.isfile(argument):  # noqa: PTH113 (Path's raises for a long argument)
            command.append(_from_spec_folder(draft, argument, Path(argument)))
        else:
            command.append(argument)
    config.skip("program")
    if command[0] in ("env", "/usr/bin/env") and command[1:] and not re.match(r"-|\w+=", command[1]):
        return command[1:]  # With no variable to set, it only looks for the program.
    return command


def _written_command(config: Config) -> list[str]:
    if not config.has("command"):
        return _DEFAULT
    written = config.with_yaml_1_1_switches("command")
    if not isinstance(written, list) or any(isinstance(item, dict | list) for item in written):
        raise config.error("command", "must be a list, with one argument on each line. Put any with a colon in quotes.")
    command = [str(item) for item in written]
    for argument in command:
        is_macro = re.fullmatch(r"\$\{.*\}", argument) and not wandb_command.VARIABLE.match(argument)
        if is_macro and argument not in _MACROS:
            raise config.error("command", f"has {argument}, which is no macro of W&B. {suggest(argument, _MACROS)}")
    return command


def _program(draft: Draft, config: Config) -> str:
    written = config.required("program", "the script that runs one trial, such as train.py")
    path = config.path(written)
    if path.is_file():
        return _from_spec_folder(draft, written, path)
    if path.suffix not in (".py", ".sh"):  # It may be a module, or a program on the PATH.
        return written
    note_missing(draft, config, "program", path)
    return _from_spec_folder(draft, written, path)


def _from_spec_folder(draft: Draft, written: str, path: Path) -> str:
    """Returns a file's path from the spec's folder, in which the script starts."""
    if (draft.folder / written).resolve() == path.resolve():
        return written
    return os.path.relpath(path.resolve(), draft.folder.resolve())


def _why_command_needs_launcher(draft: Draft, command: list[str]) -> str | None:
    """Returns why placeholders cannot give this command what W&B gives it, or None if they can."""
    if not any(argument in (*wandb_command.PER_PARAMETER, *wandb_command.AS_JSON) for argument in command):
        return "the command passes no hyperparameters"
    for argument in command:
        if argument in wandb_command.AS_JSON or wandb_command.VARIABLE.search(argument):
            return "the command has a macro that a spec lacks"
        if argument.endswith(".py") and _mentions_wandb((draft.folder / argument).resolve()):
            return "the script uses wandb"
    return None


def _mentions_wandb(script: Path) -> bool:
    return script.is_file() and b"wandb" in script.read_bytes()


def _why_values_need_launcher(draft: Draft, parameters: list[Parameter]) -> str | None:
    for parameter in parameters:
        if parameter.groups:
            return f"{parameter.groups[0]} is nested"
        if not PLACEHOLDER.fullmatch(f"{{{parameter.name}}}"):
            return f"{parameter.name} cannot stand in braces"
        if not _is_written_alike(draft.settings[f"search.{parameter.name}"]):
            return f"{parameter.name} has values that W&B writes as Python does"
    return None


def _is_written_alike(dimension: Any) -> bool:
    """Returns whether each value is the same argument here and in W&B, which writes `True` for our `true`."""
    return isinstance(dimension, dict) or all(type(value) in (int, float, str) for value in dimension)


def _with_placeholders(command: list[str], parameters: list[Parameter]) -> list[str]:
    placeholders = {parameter.name: f"{{{parameter.name}}}" for parameter in parameters}
    arguments = []
    for argument in command:
        if argument in wandb_command.PER_PARAMETER:
            arguments += wandb_command.arguments_for(argument, placeholders)
        else:
            arguments.append(_literal(argument))
    return arguments


def _literal(argument: str) -> str:
    return _FILLED_IN.sub(lambda match: "{" + match[0] + "}", argument)
