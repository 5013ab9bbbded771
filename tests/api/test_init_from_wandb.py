"""`init --from` a W&B sweep file. The expected arguments come from the installed agent's own code."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import dict_from_config_file

import sweeper
from sweeper.spec import load_spec
from sweeper.spec.space import Range
from tests.support.commands import cli
from tests.support.importing import refusal, written

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

SWEEP = {"program": "train.py", "method": "random", "metric": {"name": "loss"}, "parameters": {"x": {"value": 1}}}
MACROS = ["args", "args_no_equals", "args_no_hyphens", "args_no_boolean_flags", "args_append_hydra"]
MACROS += ["args_override_hydra"]
RECORDER = """
import json, sys
import sweeper
with open("argv", "a") as log:
    log.write(json.dumps(sys.argv[1:]) + "\\n")
sweeper.report_metrics(1.0, **{"val/score": sweeper.params()["model.rank"]})
"""


def converted(config, folder="."):
    said = cli("init", folder, "--from", written(config)).output
    return load_spec(Path(folder, "sweep.yaml")), said


def agents_arguments(macros, params):
    by_macro = create_sweep_command_args({"args": {name: {"value": value} for name, value in params.items()}})
    return [argument for macro in macros for argument in by_macro[macro]]


def test_a_grid_runs_with_the_agents_arguments_and_is_ranked_by_its_metric():
    Path("train.py").write_text(RECORDER)
    parameters = {"model.rank": {"values": [8, 16]}, "rate": {"value": 1e-5}, "note": {"value": "a b"}}
    command = ["${env}", "${interpreter}", "${program}", "{kept}", *(f"${{{macro}}}" for macro in MACROS)]
    config = SWEEP | {"method": "grid", "metric": {"name": "val/score", "goal": "maximize"}}
    _, said = converted(config | {"parameters": parameters, "command": command}, folder="new")
    assert 'sweeper.report_metrics(progress, **{"val/score": value})' in said
    assert not Path("new/wandb_command.py").exists()

    study = sweeper.run("new/sweep.yaml", overrides=["resources.devices=cpu", "wandb.mode=disabled"], quiet=True)
    recorded = [json.loads(line) for line in Path("new/argv").read_text().splitlines()]
    points = [{"model.rank": rank, "rate": 1e-5, "note": "a b"} for rank in (16, 8)]
    assert sorted(recorded) == [["{kept}", *agents_arguments(MACROS, point)] for point in points]
    assert study.best().params["model.rank"] == 16


def test_switches_nesting_json_and_wandb_config_reach_the_script_as_from_the_agent():
    Path("train.py").write_text(
        "import json, os, sys; print(json.dumps([os.environ['WANDB_SWEEP_PARAM_PATH'], *sys.argv[1:]]))"
    )
    macros = [*MACROS, "args_json"]
    command = ["python", "train.py", "${args_json_file}", "${envvar:PLACE}/rows", *(f"${{{name}}}" for name in macros)]
    spec, _ = converted(f"""
        method: grid
        command: {json.dumps(command)}
        parameters:
          augment: {{value: yes}}
          freeze: {{value: false}}
          save: {{value: "no"}}
          limit: {{value: null}}
          a.b: {{value: [q, v]}}
          optimizer:
            parameters:
              lr: {{value: 1e-5}}
              betas: {{parameters: {{first: {{value: 0.9}}}}}}
    """)
    expected = {"augment": True, "freeze": False, "save": "no", "limit": None, "a.b": ["q", "v"]}
    expected["optimizer"] = {"lr": 1e-5, "betas": {"first": 0.9}}
    params = {name: choices[0] for name, choices in spec.search.items()}
    variables = {"SWEEPER_PARAMS": json.dumps(params), "SWEEPER_TRIAL_DIR": ".", "PLACE": "/data"}
    printed = subprocess.check_output([sys.executable, *spec.command[1:]], env=os.environ | variables)
    config_file, json_file, place, *arguments = json.loads(printed)
    assert (place, arguments) == ("/data/rows", agents_arguments(macros, expected))
    assert dict_from_config_file(config_file) == json.loads(Path(json_file).read_text()) == expected


@pytest.mark.parametrize(
    ("more", "script"),
    [
        ({"command": ["python", "train.py"]}, ""),
        ({"command": ["python", "train.py", "${args}"], "program": None}, "import wandb"),
        ({"parameters": {"x": {"value": True}}}, ""),
    ],
)
def test_a_script_that_placeholders_would_leave_with_other_values_gets_the_launcher(more, script):
    Path("train.py").write_text(script)
    spec, _ = converted(SWEEP | more)
    assert spec.command[:4] == ["python", "wandb_command.py", "python", "train.py"]


def floats(low, high, **more):
    return Range(low=low, high=high, integer=False, **more)


def whole(low, high, **more):
    return Range(low=low, high=high, integer=True, **more)


@pytest.mark.parametrize(
    ("name", "theirs", "ours", "is_exact"),
    [
        ("x", {"distribution": "constant", "value": 2}, [2], True),
        ("x", {"values": ["a", "b"], "probabilities": [0.9, 0.1]}, ["a", "b"], False),
        ("epochs", {"min": 1, "max": 5}, whole(1, 5), True),
        ("x", {"min": 0, "max": 0.5}, floats(0, 0.5), True),
        ("lora_r", {"distribution": "uniform", "min": 1, "max": 5}, floats(1, 5), True),
        ("x", {"distribution": "q_uniform", "min": 10, "max": 70, "q": 8}, whole(8, 72, step=8), True),
        ("x", {"distribution": "q_uniform", "min": 0.1, "max": 0.7, "q": 0.1}, floats(0.1, 0.7, step=0.1), True),
        ("x", {"distribution": "log_uniform", "min": math.log(1e-4), "max": 0}, floats(1e-4, 1, log=True), True),
        ("x", {"distribution": "log_uniform_values", "min": 1, "max": 100}, floats(1, 100, log=True), True),
        ("x", {"distribution": "inv_log_uniform", "min": 0, "max": math.log(100)}, floats(0.01, 1, log=True), True),
        ("x", {"distribution": "inv_log_uniform_values", "min": 0.1, "max": 2}, floats(0.1, 2, log=True), True),
        ("x", {"distribution": "q_log_uniform_values", "min": 2, "max": 500}, whole(2, 500, log=True), True),
        ("x", {"distribution": "q_log_uniform_values", "min": 8, "max": 32, "q": 8}, [8, 16, 24, 32], False),
        ("x", {"distribution": "normal", "mu": 5, "sigma": 0.5}, floats(4, 6), False),
        ("x", {"distribution": "q_normal", "mu": 50, "sigma": 10, "q": 10}, whole(30, 70, step=10), False),
        ("x", {"distribution": "log_normal", "sigma": math.log(10)}, floats(0.01, 100, log=True), False),
        ("x", {"distribution": "beta", "a": 2, "b": 5}, floats(0, 1), False),
    ],
)
def test_each_distribution_keeps_its_values_or_is_listed(name, theirs, ours, is_exact):
    spec, said = converted(SWEEP | {"parameters": {name: theirs}})
    assert spec.search == {name: ours}
    assert (f"parameters.{name}" not in said.partition("Not carried over:")[2]) == is_exact


def test_a_long_rounded_log_scale_keeps_its_ends_its_multiples_and_its_median():
    theirs = {"distribution": "q_log_uniform_values", "min": 64, "max": 65536, "q": 8}
    values = converted(SWEEP | {"parameters": {"x": theirs}})[0].search["x"]
    assert (values[0], values[-1], {value % 8 for value in values}) == (64, 65536, {0})
    assert values[len(values) // 2] == pytest.approx(math.sqrt(64 * 65536), rel=0.15)


def test_the_sweeps_other_keys_become_settings_or_are_listed():
    config = SWEEP | {"name": "LoRA / v1.5", "project": "tuning", "entity": "acme", "run_cap": 7, "description": "a"}
    config |= {"early_terminate": {"type": "hyperband", "min_iter": 3}, "metric": {"name": "accuracy", "target": 0.9}}
    spec, said = converted(config)
    assert (spec.study, spec.wandb.project, spec.wandb.entity) == ("LoRA-v1.5", "tuning", "acme")
    sweep = spec.sweep
    assert (sweep.trials, sweep.sampler, sweep.pruner, sweep.direction) == (7, "random", "hyperband", "minimize")
    assert re.findall(r": ([\w.]+): ", said.partition("Not carried over:")[2]) == [
        "metric.target",
        "early_terminate.min_iter",
    ]


def test_a_grid_is_run_whole_and_unpruned():
    spec, _ = converted(SWEEP | {"method": "grid", "parameters": {"x": {"min": 1, "max": 20}, "y": {"values": [1, 2]}}})
    assert (spec.most_trials, spec.sweep.pruner) == (40, "none")


@pytest.mark.parametrize(
    ("more", "options", "said"),
    [
        ({"program": None}, [], "program is missing"),
        ({"method": "tpe"}, [], "method must be grid, random or bayes"),
        ({"command": ["python", "${arg}"]}, [], "no macro of W&B. Did you mean ${args}?"),
        ({"parameters": {"x": 3}}, [], "parameters.x must be a mapping"),
        ({"parameters": {"x": {"min": 3}}}, [], "parameters.x has no max"),
        ({"parameters": {"x": {"min": 0, "max": 1, "distribuiton": "uniform"}}}, [], "Did you mean distribution?"),
        ({"parameters": {"x": {"distribution": "log_uniform_values", "min": 0, "max": 1}}}, [], "needs min above 0"),
        ({"parameters": {"x": {"distribution": "log_uniform", "min": 1, "max": 1000}}}, [], "log_uniform_values"),
        ({"method": "grid", "parameters": {"x": {"min": 0, "max": 0.5}}}, [], "a grid cannot cover it"),
        ({}, ["--data", "theirs.yaml"], "Leave --data out"),
    ],
)
def test_a_sweep_that_cannot_run_is_refused_by_name(more, options, said):
    assert said in refusal(SWEEP | more, *options)


def test_a_sweep_file_is_named_as_such_and_never_offered_for_removal():
    file = written(SWEEP | {"command": ["python", "train.py"]}, "sweep")
    assert cli("check", file, code=2).stderr.strip().endswith("sweeper init --from sweep.yaml")
    assert "Rename it" in cli("init", "--from", file, code=2).stderr
