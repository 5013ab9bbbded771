"""Installed outside the checkout, `sweeper init && sweeper run sweep.yaml` works."""

import json
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.commands import ROOT

pytestmark = pytest.mark.packaging


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_quickstart_beats_the_untuned_model(source, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    venv.create("env", with_pip=True)
    target = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT)
        target = next(Path("dist").glob("*.whl"))
    run("env/bin/pip", "install", "--no-deps", target)
    # The dependencies are borrowed. A path added this way does not bring the checkout's editable install along.
    (next(Path("env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    assert run("env/bin/python", "-c", "import sweeper; print(sweeper.__file__)").startswith(
        str(Path("env").absolute())
    )
    run("env/bin/sweeper", "init")
    run("env/bin/sweeper", "run", "sweep.yaml", "--trials", "1")
    best = json.loads(run("env/bin/sweeper", "best", "sweep.yaml", "--json"))
    assert best["eval_loss"] < 0.75 * best["baseline"]["eval_loss"]
