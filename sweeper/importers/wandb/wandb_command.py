"""Starts one trial's script as W&B's agent would: it fills in the command's macros, and `wandb.config`.

    python wandb_command.py [--nested=NAME ...] COMMAND...

`--nested=optimizer` makes one mapping of the hyperparameters whose names begin with `optimizer.`.
`sweeper init --from` copies this file beside a spec that needs it.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

# The arguments that each macro makes of one hyperparameter.
PER_PARAMETER = {
    "${args}": ["--{name}={value}"],
    "${args_no_boolean_flags}": ["--{name}={value}"],
    "${args_no_equals}": ["--{name}", "{value}"],
    "${args_no_hyphens}": ["{name}={value}"],
    "${args_append_hydra}": ["+{name}={value}"],
    "${args_override_hydra}": ["++{name}={value}"],
}
AS_JSON = ("${args_json}", "${args_json_file}")
VARIABLE = re.compile(r"\$\{envvar:([A-Z0-9_]*)\}")


def main(command: list[str]) -> None:
    groups = []
    while command[0].startswith("--nested="):
        groups.append(command.pop(0).removeprefix("--nested="))
    params = nested(json.loads(os.environ["SWEEPER_PARAMS"]), groups)
    folder = Path(os.environ["SWEEPER_TRIAL_DIR"])

    config_file = folder / "wandb-config.yaml"
    writer = YAML(typ="safe", pure=True)
    writer.version = (1, 1)  # as wandb reads it, to which 1e-05 is text
    writer.dump({name: {"value": value} for name, value in params.items()}, config_file)
    os.environ["WANDB_SWEEP_PARAM_PATH"] = str(config_file)

    arguments = []
    for argument in command:
        arguments += filled_in(argument, params, folder)
    if arguments[0] == "python":
        arguments[0] = sys.executable
    os.execvp(arguments[0], arguments)


def nested(params: dict[str, Any], groups: list[str]) -> dict[str, Any]:
    """Returns the hyperparameters with those of each group in a mapping of their own."""
    result: dict[str, Any] = {}
    for name, value in params.items():
        mapping = result
        prefix = ""
        for group in sorted(groups, key=len):
            if name.startswith(f"{group}."):
                mapping = mapping.setdefault(group.removeprefix(prefix), {})
                prefix = f"{group}."
        mapping[name.removeprefix(prefix)] = value
    return result


def filled_in(argument: str, params: dict[str, Any], folder: Path) -> list[str]:
    if argument in PER_PARAMETER:
        return arguments_for(argument, params)
    if argument == "${args_json}":
        return [json.dumps(params)]
    if argument == "${args_json_file}":
        file = folder / "wandb-config.json"
        file.write_text(json.dumps(params), "utf-8")
        return [str(file)]
    # As in W&B, a variable that is not set gives its own name.
    return [VARIABLE.sub(lambda match: os.environ.get(match[1], match[1]), argument)]


def arguments_for(macro: str, params: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in params.items():
        is_flag = macro == "${args_no_boolean_flags}" and isinstance(value, bool)
        if not is_flag:
            arguments += [form.format(name=name, value=value) for form in PER_PARAMETER[macro]]
        elif value:
            arguments.append(f"--{name}")
    return arguments


if __name__ == "__main__":
    main(sys.argv[1:])
