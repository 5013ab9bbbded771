"""Installed outside the checkout, `sweeper init && sweeper run sweep.yaml` works."""

import ast
import json
import re
import site
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from tests.support.commands import ROOT

pytestmark = pytest.mark.packaging


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", [pytest.param("wheel", marks=pytest.mark.long), "git"])
def test_the_installed_quickstart_beats_the_untuned_model(source, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # beside other tests, threads that spin would wait for a core
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    venv.create("env", with_pip=True)
    target = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT)
        target = next(Path("dist").glob("*.whl"))
    run("env/bin/pip", "uninstall", "--yes", "setuptools")  # a new environment's may be older than torch needs
    # The dependencies are borrowed. A path added this way does not bring the checkout's editable install along.
    (next(Path("env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    run("env/bin/pip", "install", "--ignore-installed", "--no-deps", target)
    assert run("env/bin/python", "-c", "import sweeper; print(sweeper.__file__)").startswith(
        str(Path("env").absolute())
    )
    run("env/bin/sweeper", "init")
    if source == "git":  # it is built into the same wheel
        assert "is valid" in run("env/bin/sweeper", "check", "sweep.yaml")
        return
    # pip resolves what is declared, and finds that the versions which the tests ran on satisfy all of it.
    report = run(
        "env/bin/pip", "install", "--dry-run", "--no-index", "--quiet", "--report", "-", "sweeper[deepspeed,postgres]"
    )
    assert json.loads(report)["install"] == []
    shorter = ["sweep.evaluate_at=[1]", "sweep.generation.max_new_tokens=4", "data.eval=0.05"]
    shorter += ["data.max_train_examples=16", "search.batch_size=[2]", "search.learning_rate=[1e-3]"]
    run("env/bin/sweeper", "run", "sweep.yaml", "--trials", "1", *(f"--set={setting}" for setting in shorter))
    best = json.loads(run("env/bin/sweeper", "best", "sweep.yaml", "--json"))
    assert best["eval_loss"] < 0.75 * best["baseline"]["eval_loss"]


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {re.match(r"[\w.-]+", line)[0] for line in project["dependencies"] + extras}
    nodes = [node for path in ROOT.glob("sweeper/**/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"sweeper", "pydantic_core"}
    owners = packages_distributions()
    assert {owners[name][0].lower().replace("_", "-") for name in imported} - declared == set()
